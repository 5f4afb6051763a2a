"""The options of scoring, calibrating and tokenizing, in groups, and the groups that each command takes."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import (
    TYPE_CHECKING,
    Annotated,
    Protocol,
    TypedDict,
)

from lossbook.flows.options.declare import Option, bounds, pairs
from lossbook.store.remote.url import parse_remote
from lossbook.tasks.engines.options import Value, engine_options
from lossbook.tasks.models.engine_table import ENGINES
from lossbook.tasks.models.placement import DTYPES
from lossbook.tasks.scoring.protocols import PROTOCOLS
from lossbook.tasks.sources.options import QUOTINGS
from lossbook.tasks.user_code.transforms import Transformed

if TYPE_CHECKING:
    from torch import device as Device
    from torch import dtype as DType
    from transformers import PreTrainedTokenizerBase
else:
    Device = DType = PreTrainedTokenizerBase = str

Spec = str | os.PathLike[str]
Tokenizer = Spec | PreTrainedTokenizerBase


class Rows(Protocol):
    """Data in memory: a list, a DataFrame, an Arrow table or a Dataset. Their libraries need not be installed."""

    def __len__(self) -> int: ...


Data = Spec | Rows | Transformed


class ReadOptions(TypedDict, total=False):
    """How a source is read. Steps take them as a `Reading`."""

    field: Annotated[
        str | None,
        Option("The text column; a.b reaches into a nested one. Default: text, or the only text column.", "NAME"),
    ]
    encoding: Annotated[str | None, Option("The files' encoding, such as cp1252. Default: UTF-8 or UTF-16.", "NAME")]
    delimiter: Annotated[str | None, Option("The separator in a CSV file. Default: found from the file.", "CHAR")]
    no_header: Annotated[bool, Option("A CSV file starts with data. Its columns are column_1, column_2 and so on.")]
    header_line: Annotated[int | None, Option("The line of a CSV file's header. Default: found from the file.", "N", 1)]
    quoting: Annotated[
        str | None,
        Option("Whether quotes enclose cells or are text. Default: found from the file.", "csv|none", choices=QUOTINGS),
    ]
    raw: Annotated[bool, Option("Keep a text file's byte-order mark and CRLF.")]
    skip_bad: Annotated[bool, Option("Skip and count rows that cannot be read.")]


class TokenFileOptions(TypedDict, total=False):
    token_dtype: Annotated[
        str | None,
        Option(
            "uint16 or uint32: the width of bare ids in a .bin or .npy. Default: by the tokenizer's size.",
            "TYPE",
            choices=["uint16", "uint32"],
        ),
    ]


class TokenOptions(TokenFileOptions, total=False):
    plain_specials: Annotated[bool, Option("Read special-token spellings in the text as plain text.")]


class _WindowOptions(TypedDict, total=False):
    protocol: Annotated[
        str | None,
        Option(f"{', '.join(PROTOCOLS)}. Default: blocks, or rows for rows of token ids.", "NAME", choices=PROTOCOLS),
    ]
    length: Annotated[
        int | None, Option("Tokens in a window. Default: 2048 or the model's context, whichever is less.", "N", 2)
    ]
    stride: Annotated[
        int | None, Option("Tokens from one window to the next, for strided. Default: half the length.", "N", 1)
    ]
    limit: Annotated[
        int | None, Option("Score only the first N windows of a stream, or the first N documents.", "N", 1)
    ]
    bos: Annotated[bool, Option("Start every window with BOS.")]
    eos: Annotated[bool, Option("End every document with EOS, and score it.")]
    trim_vocab: Annotated[bool, Option("Take the softmax over the tokenizer's ids only, for a padded head.")]


class _ModelOptions(TypedDict, total=False):
    tokenizer: Annotated[Tokenizer | None, Option("Use this tokenizer, not the model's own.", "MODEL")]
    dtype: Annotated[
        str | DType | None,
        Option(f"{', '.join(DTYPES)}. Default: the checkpoint's on a GPU, float32 on a CPU.", "TYPE", choices=DTYPES),
    ]


class EngineOptions(TypedDict, total=False):
    engine: Annotated[
        str | None,
        Option(
            "What scores GGUF files: transformers (the default), or llama.cpp's own kernels.", "NAME", choices=ENGINES
        ),
    ]
    engine_options: Annotated[
        Mapping[str, Value] | None,
        Option(
            "A setting of the engine. Repeatable. plain=true for transformers; for llama.cpp, as in kv_type=q8_0.",
            "KEY=VALUE",
            flag="engine-option",
            parse=engine_options,
        ),
    ]


class ScoreOptions(_WindowOptions, TokenOptions, _ModelOptions, EngineOptions, total=False):
    """What is scored, and how."""

    detokenize: Annotated[
        str | None, Option("Apply lm-evaluation-harness's WikiText clean-up.", "wikitext", choices=["wikitext"])
    ]
    sums_only: Annotated[bool, Option("Keep each document's sums and no per-token values, for very large corpora.")]
    shard_tokens: Annotated[
        int | None, Option("About how many tokens make a shard, the unit of caching and resuming.", "N", 1)
    ]


class PickleOptions(TypedDict, total=False):
    allow_pickle: Annotated[bool, Option("Load pickled weights (pytorch_model.bin).", in_file=False)]


class LoadOptions(PickleOptions, total=False):
    """How a model is put on the machine. Only the permission for kernels is keyed."""

    device: Annotated[str | Device | None, Option("cpu, mps, cuda or cuda:N. Default: the best there is.", "NAME")]
    batch_tokens: Annotated[
        int | None, Option("Tokens in a batch. It changes speed and memory, never a result.", "N", 1)
    ]
    max_memory: Annotated[
        str | None,
        Option("Spread the model within these limits, as in 20GiB or 0=20GiB,cpu=64GiB; then on disk.", "LIMITS"),
    ]
    allow_hub_kernels: Annotated[
        bool, Option("Let transformers fetch and run kernels from the Hub, as FP8 and MXFP4 have.", in_file=False)
    ]


class StoreOptions(TypedDict, total=False):
    store: Annotated[
        Spec | None,
        Option("The store. Default: LOSSBOOK_STORE, else the nearest .lossbook, else a new one here.", "DIR"),
    ]


class _TrustOptions(TypedDict, total=False):
    trust_remote_code: Annotated[bool, Option("Run the code that comes with a model.", in_file=False)]


class RunOptions(StoreOptions, _TrustOptions, total=False):
    """How a run goes about its work. None of it changes a result."""

    force: Annotated[bool, Option("Compute again, whatever is cached.", in_file=False)]
    dry_run: Annotated[bool, Option("Say what would run and which input changed, and compute nothing.", in_file=False)]
    reuse_across_versions: Annotated[bool, Option("Accept results from other versions of transformers or tokenizers.")]
    remote: Annotated[
        Spec | None,
        Option(
            "Look in this shared cache before computing; or none. Default: LOSSBOOK_REMOTE.", "URL", parse=parse_remote
        ),
    ]
    upload: Annotated[
        bool, Option("Upload results to the remote as they are made, with text and tokens.", in_file=False)
    ]
    upload_weights: Annotated[bool, Option("As --upload, and model weights too.", in_file=False)]
    dask: Annotated[str | None, Option("Spread the work over this Dask cluster.", "ADDRESS")]
    workers: Annotated[int | None, Option("Spread the work over N local workers, each with its own GPU.", "N", 1)]
    quiet: Annotated[bool, Option("Show no progress.", in_file=False)]


class StepOptions(TypedDict, total=False):
    experiment: Annotated[str | None, Option("The training run. Default: the folder above a checkpoint.", "NAME")]
    step: Annotated[int | None, Option("The training step. Default: from trainer_state.json, or the name.", "N", 0)]


class ResultOptions(StepOptions, total=False):
    name: Annotated[str | Sequence[str] | None, Option("The model's name in results; once for each model.", "NAME")]
    out: Annotated[Spec | None, Option("Write the losses as a .parquet table or a .safetensors matrix.", "FILE")]
    unit: Annotated[
        str | None, Option("The unit of the losses in --out. Default: nats.", "nats|bits", choices=["nats", "bits"])
    ]


class MetricOptions(TypedDict, total=False):
    metrics: Annotated[
        Mapping[str, str] | None,
        Option(
            "Also give the mean of this SQL expression over the tokens, as in top1=top_correct. Repeatable.",
            "NAME=SQL",
            in_file=False,  # a project defines its metrics once, and its tables name them
            flag="metric",
            parse=partial(pairs, "metric"),
        ),
    ]


class GateOptions(MetricOptions, total=False):
    by: Annotated[
        str | None, Option("Give figures for each value of this column, and hold each to the limits.", "COLUMN")
    ]
    max_perplexity: Annotated[float | None, Option("End with status 3 above this perplexity.", "X")]
    max: Annotated[
        Mapping[str, float] | None,
        Option("End with status 3 if a metric is above X. Repeatable.", "NAME=X", parse=partial(bounds, "max")),
    ]
    min: Annotated[
        Mapping[str, float] | None,
        Option("End with status 3 if a metric is below X. Repeatable.", "NAME=X", parse=partial(bounds, "min")),
    ]


class LimitOptions(GateOptions, total=False):
    max_kl: Annotated[float | None, Option("End with status 3 above this mean KL.", "X")]
    max_increase: Annotated[float | None, Option("End with status 3 if perplexity rises by more.", "PERCENT")]


class ReferenceOptions(TypedDict, total=False):
    reference_dtype: Annotated[
        str | DType | None,
        Option("The reference's own dtype. Without it, both sides run in the same one.", "TYPE", choices=DTYPES),
    ]
    reference_engine: Annotated[str | None, Option("The reference's own engine.", "NAME", choices=ENGINES)]
    reference_engine_options: Annotated[
        Mapping[str, Value] | None,
        Option(
            "For the reference, in place of every --engine-option. Repeatable.",
            "KEY=VALUE",
            flag="reference-engine-option",
            parse=engine_options,
        ),
    ]


class SelectOptions(TypedDict, total=False):
    """A row must meet the condition and be within all bounds, which are inclusive. `keep` is a share of those rows."""

    keep: Annotated[
        float | None, Option("Keep this share, with the lowest perplexity or ratio to the reference's.", "PERCENT")
    ]
    where: Annotated[str | None, Option("Keep rows that meet this condition on columns and figures.", "SQL")]
    min_perplexity: Annotated[float | None, Option("Keep rows with at least this perplexity.", "X")]
    max_perplexity: Annotated[float | None, Option("Keep rows with at most this perplexity.", "X")]
    min_percentile: Annotated[float | None, Option("Keep rows from this percentile of perplexity.", "P")]
    max_percentile: Annotated[float | None, Option("Keep rows up to this percentile of perplexity.", "P")]


class RecipeOptions(TypedDict, total=False):
    """They go before the recipe's own keys of the same names."""

    rows: Annotated[int | None, Option("Rows in all, shared out among the parts.", "N", 1)]
    length: Annotated[int | None, Option("Tokens in a row.", "N", 2)]
    samples: Annotated[int | None, Option("Stop at N documents in each part.", "N", 1)]
    seed: Annotated[int | None, Option("For the parts that have no seed of their own.", "N", 0)]


class SetOptions(RecipeOptions, total=False):
    data: Annotated[Data | None, Option("The text, or for exl2 its folder.", "SOURCE")]
    out: Annotated[Spec | None, Option("The set, as .safetensors; or the file for the tool of --for.", "FILE")]
    exports: Annotated[Mapping[str, Spec] | None, Option("The file to write for each tool.")]
    overlap: Annotated[
        Data | Sequence[Data] | None, Option("Check for text shared with this source. Repeatable.", "SOURCE")
    ]
    overlap_field: Annotated[str | None, Option("As --field, for --overlap.", "NAME", in_file=False)]
    name: Annotated[str | None, Option("The set's name in the catalog.", "NAME", in_file=False)]


class LayoutOptions(TypedDict, total=False):
    """What a token file holds."""

    protocol: Annotated[str | None, Option("Write SFT examples, with labels.", "responses", choices=["responses"])]
    length: Annotated[int | None, Option("Pack text into rows of N tokens; or fit examples to N (2048).", "N", 2)]
    reward_model: Annotated[bool, Option("Write the reward-modelling form.")]
    bos: Annotated[bool, Option("Start every example with BOS.")]
    eos: Annotated[bool, Option("End every example with EOS, as a label too.")]


# What each command takes.
class ProjectOptions(LoadOptions, RunOptions): ...


class TraceOptions(ScoreOptions, ReadOptions, ProjectOptions): ...


class CallbackOptions(MetricOptions, TraceOptions): ...


class EvalOptions(GateOptions, ResultOptions, TraceOptions): ...


class CompareOptions(LimitOptions, ReferenceOptions, EvalOptions): ...


class FilterOptions(SelectOptions, TraceOptions): ...


class CalibOptions(SetOptions, TokenFileOptions, ReadOptions, RunOptions): ...


class TokenizeOptions(LayoutOptions, TokenOptions, ReadOptions, RunOptions): ...


class DecodeOptions(TokenFileOptions, RunOptions): ...


class CheckOptions(_ModelOptions, LoadOptions, _TrustOptions, total=False):
    length: Annotated[int | None, Option("Tokens in the longest window. Default: 2048, or 256 on a CPU.", "N", 8)]


class RegisterOptions(PickleOptions, RunOptions): ...
