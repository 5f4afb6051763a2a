"""What a user should know where llama.cpp would feed a model other ids than those that it was scored on."""

from lossbook.flows.pipelines.windows import EvalData, Windows
from lossbook.flows.run import Run
from lossbook.store.errors import InputError
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.steps.tokenizer_check import check_tokenizer


def tokenizer_warnings(run: Run, model: ModelFiles, data: EvalData, windows: Windows) -> list[str]:
    if data.ids:
        return []
    record = run.step(check_tokenizer(shard=windows.record.pieces[0], tokenizer=data.tokenizer, model=model))
    facts, found, name = record.facts, [], data.tokenizer.name
    if facts.get("failed"):
        return [f"{model.name}: llama.cpp's tokenizer fails on the start of the data, so the ids were not checked."]
    if facts["differing"] and data.options["protocol"] == "llamacpp" and not data.options.get("tokenizer"):
        raise InputError(
            f"{model.name}: llama.cpp's tokenizer differs from that of {name} in {facts['differing']:,} of the data's "
            f"first {facts['tokens']:,} tokens, so the score would not be llama-perplexity's. Use another protocol, "
            "or name the tokenizer that you want with --tokenizer."
        )
    if facts["differing"]:
        found.append(
            f"{model.name}: llama.cpp's tokenizer differs in {facts['differing']:,} of the data's first "
            f"{facts['tokens']:,} tokens. The score is on the ids that transformers gives for {name}; "
            "--tokenizer names another model's."
        )
    by_default = not data.options.get("bos") and data.options["protocol"] not in ("rolling", "responses")
    if by_default and facts["adds_bos"] != bool(windows.vocabulary.prefix):
        if facts["adds_bos"]:
            found.append(f"{model.name}: llama.cpp starts a text with BOS, and it was scored without. --bos adds it.")
        else:
            found.append(f"{model.name}: it was scored with BOS first, and llama.cpp adds none.")
    return found
