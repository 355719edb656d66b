# From a data set's files to the encoded examples that a model trains on.


use rule job_with_resources as generate with:
    """Generate synthetic scenes and their questions, in the official VQA file format."""
    pathvars:
        rule="generate",
    localrule: bridge.should_run_on_login_node("generate")


use rule job_with_resources as read with:
    """Read questions and annotations into one table."""
    input:
        questions=bridge.select_inputs("questions", "files"),
        annotations=bridge.select_inputs("annotations"),
        test_ids=bridge.select_inputs("test_ids"),
    pathvars:
        rule="read",
    localrule: bridge.should_run_on_login_node("read")


use rule job_with_resources as subset with:
    """Select the questions about a seeded sample of the images, or the questions of a test set."""
    input:
        questions=bridge.select_inputs("questions"),
        split=bridge.select_inputs("split", "examples"),
        ids=bridge.select_inputs("ids", "without"),
    pathvars:
        rule="subset",
    localrule: bridge.should_run_on_login_node("subset")


use rule job_with_resources as tokenize with:
    """Split each question into tokens."""
    input:
        questions=bridge.select_inputs("questions"),
    pathvars:
        rule="tokenize",
    localrule: bridge.should_run_on_login_node("tokenize")


use rule job_with_resources as split with:
    """Assign the questions to the training, hold-out and test splits."""
    input:
        questions=bridge.select_inputs("questions"),
        test_ids=bridge.select_inputs("test_ids"),
    pathvars:
        rule="split",
    localrule: bridge.should_run_on_login_node("split")


use rule job_with_resources as encode with:
    """Build the word and answer vocabularies, and encode each question as word ids and soft targets."""
    input:
        questions=bridge.select_inputs("questions"),
        tokens=bridge.select_inputs("tokens"),
        split=bridge.select_inputs("split"),
        glove=bridge.select_inputs("glove"),
    pathvars:
        rule="encode",
    localrule: bridge.should_run_on_login_node("encode")
