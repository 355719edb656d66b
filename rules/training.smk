# A run's training phases, predictions and scores. Runs share jobs, and a job continues into the later stages.


use rule job_with_resources as train with:
    """Train phases, each from its predecessor. Then predict and score, while the feature store is still loaded."""
    input:
        examples=bridge.select_inputs("examples"),
        questions=bridge.select_inputs("questions", "original_ids"),
        tokens=bridge.select_inputs("tokens"),
        features=bridge.select_inputs("features", "trained_on"),
        sentences=bridge.select_inputs("sentences"),
        pretrained=bridge.select_inputs("weights", "images"),
        hints=bridge.select_inputs("hints"),
        previous=bridge.select_inputs("earlier", "trained"),
        branch=bridge.select_inputs("branch"),
        user_files=bridge.select_inputs("model", "objective", "extractor", "inference"),
    pathvars:
        rule="train",
    localrule: bridge.should_run_on_login_node("train")


use rule job_with_resources as predict with:
    """With existing weights, predict and score the test and hold-out splits, or predict an unannotated split."""
    input:
        trained=bridge.select_inputs("trained"),
        examples=bridge.select_inputs("examples"),
        questions=bridge.select_inputs("questions", "original_ids"),
        tokens=bridge.select_inputs("tokens"),
        features=bridge.select_inputs("features", "trained_on"),
        sentences=bridge.select_inputs("sentences"),
        pretrained=bridge.select_inputs("weights", "images"),
        user_files=bridge.select_inputs("objective", "inference"),
    pathvars:
        rule="predict",
    localrule: bridge.should_run_on_login_node("predict")


use rule job_with_resources as score with:
    """Compute the official accuracy of existing predictions, or of a question-type prior."""
    input:
        predictions=bridge.select_inputs("predictions", "scores", "file"),
        examples=bridge.select_inputs("examples"),
        questions=bridge.select_inputs("questions", "original_ids"),
    pathvars:
        rule="score",
    localrule: bridge.should_run_on_login_node("score")


use rule base_job as choose with:
    """Select the best candidate of a sweep on the validation split."""
    input:
        candidates=bridge.select_inputs("candidates"),
    pathvars:
        rule="choose",
    localrule: bridge.should_run_on_login_node("choose")
