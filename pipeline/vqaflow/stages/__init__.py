"""One frozen dataclass per stage, and one class per type of result directory. No module here imports torch."""
