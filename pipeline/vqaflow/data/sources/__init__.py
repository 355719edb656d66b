"""The sources of questions, annotations and predictions: file readers, generated scenes and downloads."""
