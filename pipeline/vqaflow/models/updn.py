"""UpDn: bottom-up and top-down attention (Anderson et al. 2018), as implemented by Hengyuan Hu."""

from torch import nn

from vqaflow.models.batch import Batch, Output, Sizes
from vqaflow.models.layers import Dropout, NormedLinear, WordEmbedding, build_classifier
from vqaflow.models.parts.linear import prepare_weights_on_gpu
from vqaflow.models.parts.recurrent import GRU
from vqaflow.options import ModelSettings, Rate, Width


class Settings(ModelSettings):
    hidden: Width = 1024
    attention_dropout: Rate = 0.2
    classifier_dropout: Rate = 0.5


class Model(nn.Module):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__()
        hidden = self.question_width = self.joint_width = settings.hidden
        self.max_tokens = sizes.max_tokens
        self.embedding = WordEmbedding(sizes)
        self.encoder = GRU(sizes.word_width, hidden)
        self.attend_regions = NormedLinear(sizes.region_width, hidden, relu=True)
        self.attend_question = NormedLinear(hidden, hidden, relu=True)
        self.attention_dropout = Dropout(settings.attention_dropout)
        self.attention_score = NormedLinear(hidden, 1)
        self.fuse_image = NormedLinear(sizes.region_width, hidden, relu=True)
        self.fuse_question = NormedLinear(hidden, hidden, relu=True)
        self.classifier = build_classifier(hidden, 2 * hidden, sizes.answers, settings.classifier_dropout)

    @prepare_weights_on_gpu
    def forward(self, batch: Batch) -> Output:
        questions, regions = batch.questions, batch.regions
        question = self.encoder.encode_left_padded(self.embedding(questions.words), questions.layout, self.max_tokens)

        # w · dropout(key * query) equals dropout(key) · (w * query), which avoids an elementwise product per region.
        keys = self.attention_dropout(regions.per_question(self.attend_regions(regions.features)))
        query = self.attend_question(question) * self.attention_score.weight
        attention = regions.layout.softmax(regions.layout.dot(keys, query) + self.attention_score.bias)
        image = regions.pool_features(attention)

        joint = self.fuse_question(question) * self.fuse_image(image)
        return Output(self.classifier(joint), question, joint, attention)
