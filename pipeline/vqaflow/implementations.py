"""The function that computes each stage type.

Each function takes the stage and its output directory. It is named as `module:function` and imported only by the job
that runs it, so that planning never imports torch. The module and its imports are the code in the stage's identity.
"""

from vqaflow.engine.stage import Stage
from vqaflow.stages import data, features, products, runs

FUNCTION_BY_STAGE_TYPE: dict[type[Stage], str] = {
    data.DownloadStage: "data.sources.download:download_from_mirrors",
    data.FreezeFileStage: "data.sources.download:copy_user_file",
    data.GenerateScenesStage: "data.sources.scenes:generate_scenes",
    data.ReadVqaStage: "data.sources.importing:import_annotated_questions",
    data.ReadUnansweredStage: "data.sources.importing:import_unannotated_questions",
    data.UnpackImagesStage: "data.sources.importing:extract_embedded_images",
    data.ReadTableStage: "data.sources.importing:import_user_questions",
    data.ReadIdsStage: "data.sources.importing:write_original_ids",
    data.RebuildVqaCpStage: "data.sources.importing:rebuild_vqa_cp_split",
    data.SubsetStage: "data.questions:filter_by_image_subset",
    data.TokenizeStage: "data.vocabularies:tokenize_questions",
    data.SplitStage: "data.splits:split_questions",
    data.EncodeStage: "data.examples:encode_examples",
    features.FetchImagesStage: "features.coco_images:build_image_archive",
    features.FetchHubModelStage: "features.hub:fetch_hub_weights",
    features.FetchZooModelStage: "features.extractors.faster_rcnn:fetch_model_zoo_weights",
    features.ExtractShardStage: "features.extract:extract_feature_shard",
    features.JoinShardsStage: "features.extract:merge_feature_shards",
    features.ImportFeaturesStage: "features.importing:import_stage_sources",
    features.NormaliseFeaturesStage: "features.store:write_l2_normalised_store",
    features.EmbedQuestionsStage: "features.sentence_embeddings:embed_questions",
    features.ScoreHintsStage: "features.hints:write_hint_scores",
    runs.TrainBranchStage: "training.phases:train_branch",
    runs.TrainStage: "training.phases:train_phase",
    runs.AttachInferenceStage: "training.attach_inference:attach_inference_rule",
    runs.PredictStage: "evaluation.predict:predict_evaluation_splits",
    runs.SubmissionStage: "evaluation.predict:write_submission",
    runs.ScoreStage: "evaluation.scoring:score_predictions",
    runs.ScorePriorStage: "evaluation.scoring:score_prior_baseline",
    runs.SelectTestSetStage: "data.test_sets:select_test_questions",
    runs.AnswerTestSetStage: "evaluation.predict:predict_test_set",
    runs.PredictPretrainedStage: "evaluation.pretrained:predict_with_pretrained_model",
    runs.ScoreAnswersStage: "evaluation.scoring:score_test_set",
    runs.ScoreFileStage: "evaluation.matching:score_prediction_file",
    runs.ScoreSubsetStage: "evaluation.scoring:score_test_subset",
    runs.SelectCandidateStage: "evaluation.scoring:select_best_candidate",
    products.TableStage: "report.tables.build:write_report_table",
    products.FigureStage: "report.figures.build:draw_figure",
    products.PageStage: "report.page.build:build_report_page",
    products.PublishStage: "evaluation.answer_files:publish_submission",
}


def get_implementation(stage_type: type[Stage]) -> str:
    """Return the name of the function that computes `stage_type`, in the form that `pkgutil.resolve_name` takes."""
    return f"vqaflow.{FUNCTION_BY_STAGE_TYPE[stage_type]}"
