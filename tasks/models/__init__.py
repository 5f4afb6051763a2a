"""Finding and hashing the files of a model or tokenizer, without loading it."""
