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
from lossbook.flows.options.headings import Heading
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
        Option(
            Heading.READING,
            "The column that has the text, or a.b for a nested one. Default: text, or the only text column.",
            "NAME",
        ),
    ]
    encoding: Annotated[
        str | None,
        Option(Heading.READING, "The files' encoding, such as cp1252. UTF-8, UTF-16 and UTF-32 are detected.", "NAME"),
    ]
    delimiter: Annotated[str | None, Option(Heading.READING, "The separator in a CSV file. Default: detected.", "CHAR")]
    no_header: Annotated[
        bool,
        Option(Heading.READING, "The CSV file has no header. Its columns are called column_1, column_2 and so on."),
    ]
    header_line: Annotated[
        int | None, Option(Heading.READING, "The line number of a CSV file's header. Default: detected.", "N", 1)
    ]
    quoting: Annotated[
        str | None,
        Option(
            Heading.READING,
            "Whether quotes in a CSV file enclose cells (csv) or are text (none). Default: detected.",
            "csv|none",
            choices=QUOTINGS,
        ),
    ]
    raw: Annotated[bool, Option(Heading.READING, "Keep a text file's byte-order mark and CRLF line ends.")]
    skip_bad: Annotated[bool, Option(Heading.READING, "Skip and count malformed rows, instead of stopping.")]


class TokenFileOptions(TypedDict, total=False):
    token_dtype: Annotated[
        str | None,
        Option(
            Heading.TOKENS,
            "The type of the ids in a raw .bin or .npy file: uint16 or uint32. Default: the smaller that fits.",
            "TYPE",
            choices=["uint16", "uint32"],
        ),
    ]


class TokenOptions(TokenFileOptions, total=False):
    plain_specials: Annotated[
        bool, Option(Heading.TOKENS, "Read text such as <|endoftext|> as plain text, and not as a special token.")
    ]


class _WindowOptions(TypedDict, total=False):
    protocol: Annotated[
        str | None,
        Option(
            Heading.WINDOWS,
            f"How text is cut into windows: {', '.join(PROTOCOLS)}. Default: blocks, or rows for rows of token ids.",
            "NAME",
            choices=PROTOCOLS,
        ),
    ]
    length: Annotated[
        int | None,
        Option(
            Heading.WINDOWS,
            "Tokens in a window. Default: for most protocols 2048, or the model's context if that is shorter.",
            "N",
            2,
        ),
    ]
    stride: Annotated[
        int | None,
        Option(
            Heading.WINDOWS, "With --protocol strided, start a window every N tokens. Default: half the length.", "N", 1
        ),
    ]
    limit: Annotated[
        int | None,
        Option(
            Heading.WINDOWS,
            "Score only the first N windows, or N documents if the protocol scores each separately.",
            "N",
            1,
        ),
    ]
    bos: Annotated[bool, Option(Heading.WINDOWS, "Start every window with the BOS token.")]
    eos: Annotated[bool, Option(Heading.WINDOWS, "End every document with the EOS token, and score it.")]
    trim_vocab: Annotated[
        bool,
        Option(
            Heading.SCORING,
            "If the model has more logits than the tokenizer has ids, leave the extra ones out of the softmax.",
        ),
    ]


class _ModelOptions(TypedDict, total=False):
    tokenizer: Annotated[
        Tokenizer | None, Option(Heading.TOKENS, "Use this tokenizer instead of the model's own.", "MODEL")
    ]
    dtype: Annotated[
        str | DType | None,
        Option(
            Heading.SCORING,
            f"One of {', '.join(DTYPES)}. Default: the checkpoint's on a GPU, float32 on a CPU.",
            "TYPE",
            choices=DTYPES,
        ),
    ]


class EngineOptions(TypedDict, total=False):
    engine: Annotated[
        str | None,
        Option(
            Heading.SCORING,
            "What runs GGUF files: transformers, which dequantizes them (the default), or llama.cpp.",
            "NAME",
            choices=ENGINES,
        ),
    ]
    engine_options: Annotated[
        Mapping[str, Value] | None,
        Option(
            Heading.SCORING,
            "A setting of the engine, such as kv_type=q8_0 for llama.cpp. Repeatable.",
            "KEY=VALUE",
            flag="engine-option",
            parse=engine_options,
        ),
    ]


class ScoreOptions(_WindowOptions, TokenOptions, _ModelOptions, EngineOptions, total=False):
    """What is scored, and how."""

    detokenize: Annotated[
        str | None,
        Option(
            Heading.TOKENS,
            "Undo WikiText's spacing first, as lm-evaluation-harness does.",
            "wikitext",
            choices=["wikitext"],
        ),
    ]
    sums_only: Annotated[
        bool,
        Option(
            Heading.CACHE,
            "Store only each document's sums, and nothing for each token. It saves disk on a large corpus.",
        ),
    ]
    shard_tokens: Annotated[
        int | None,
        Option(
            Heading.CACHE, "Save scores about every N tokens, for reuse and resuming. Default: about 8,000.", "N", 1
        ),
    ]


class PickleOptions(TypedDict, total=False):
    allow_pickle: Annotated[
        bool, Option(Heading.PERMISSIONS, "Load pickled weights, such as pytorch_model.bin.", in_file=False)
    ]


class LoadOptions(PickleOptions, total=False):
    """How a model is put on the machine. Only the permission for kernels is keyed."""

    device: Annotated[
        str | Device | None,
        Option(Heading.HARDWARE, "Run on cpu, mps, cuda or cuda:N. Default: a GPU if there is one.", "NAME"),
    ]
    batch_tokens: Annotated[int | None, Option(Heading.HARDWARE, "Tokens in a batch. Lower it to save memory.", "N", 1)]
    max_memory: Annotated[
        str | None,
        Option(
            Heading.HARDWARE,
            "Spread a large model within these limits, such as 20GiB or 0=20GiB,cpu=64GiB. The rest is on disk.",
            "LIMITS",
        ),
    ]
    allow_hub_kernels: Annotated[
        bool,
        Option(
            Heading.PERMISSIONS,
            "Let transformers download and run kernels from the Hub, as for FP8 and MXFP4.",
            in_file=False,
        ),
    ]


class StoreOptions(TypedDict, total=False):
    store: Annotated[
        Spec | None,
        Option(
            Heading.CACHE,
            "The folder that keeps results. Default: LOSSBOOK_STORE, else the nearest .lossbook, else a new one.",
            "DIR",
        ),
    ]


class _TrustOptions(TypedDict, total=False):
    trust_remote_code: Annotated[
        bool, Option(Heading.PERMISSIONS, "Run the Python code that comes with a model.", in_file=False)
    ]


class RunOptions(StoreOptions, _TrustOptions, total=False):
    """How a run goes about its work. None of it changes a result."""

    force: Annotated[bool, Option(Heading.CACHE, "Compute again, even what is cached.", in_file=False)]
    dry_run: Annotated[
        bool, Option(Heading.CACHE, "Say what would be computed and why, and compute nothing.", in_file=False)
    ]
    reuse_across_versions: Annotated[
        bool, Option(Heading.CACHE, "Reuse results from other versions of transformers or tokenizers.")
    ]
    remote: Annotated[
        Spec | None,
        Option(
            Heading.CACHE,
            "A shared cache to look in before computing, or none. Default: LOSSBOOK_REMOTE.",
            "URL",
            parse=parse_remote,
        ),
    ]
    upload: Annotated[
        bool, Option(Heading.CACHE, "Upload new results to the remote, with their text and tokens.", in_file=False)
    ]
    upload_weights: Annotated[bool, Option(Heading.CACHE, "Like --upload, but with model weights too.", in_file=False)]
    dask: Annotated[
        str | None, Option(Heading.HARDWARE, "Spread the work over the Dask cluster at this address.", "ADDRESS")
    ]
    workers: Annotated[
        int | None, Option(Heading.HARDWARE, "Spread the work over N local workers, each with its own GPU.", "N", 1)
    ]
    quiet: Annotated[bool, Option(Heading.OUTPUT, "Show no progress.", in_file=False)]


class StepOptions(TypedDict, total=False):
    experiment: Annotated[
        str | None,
        Option(Heading.RESULTS, "The name of the training run. Default: the checkpoint's parent folder.", "NAME"),
    ]
    step: Annotated[
        int | None,
        Option(
            Heading.RESULTS, "The training step. Default: from trainer_state.json or the checkpoint's name.", "N", 0
        ),
    ]


class ResultOptions(StepOptions, total=False):
    name: Annotated[
        str | Sequence[str] | None,
        Option(Heading.RESULTS, "What to call the model in results. Give it once for each model.", "NAME"),
    ]
    out: Annotated[
        Spec | None,
        Option(Heading.RESULTS, "Write each token's loss to a .parquet table or a .safetensors matrix.", "FILE"),
    ]
    unit: Annotated[
        str | None,
        Option(
            Heading.RESULTS, "The unit of the losses in --out. Default: nats.", "nats|bits", choices=["nats", "bits"]
        ),
    ]


class MetricOptions(TypedDict, total=False):
    metrics: Annotated[
        Mapping[str, str] | None,
        Option(
            Heading.RESULTS,
            "Also give the mean of a SQL expression over the tokens, such as top1=top_correct. Repeatable.",
            "NAME=SQL",
            in_file=False,  # a project defines its metrics once, and its tables name them
            flag="metric",
            parse=partial(pairs, "metric"),
        ),
    ]


class GateOptions(MetricOptions, total=False):
    by: Annotated[
        str | None,
        Option(
            Heading.RESULTS,
            "Give figures for each value of this column of the data. Each must meet the limits.",
            "COLUMN",
        ),
    ]
    max_perplexity: Annotated[float | None, Option(Heading.LIMITS, "Fail if perplexity is above X.", "X")]
    max: Annotated[
        Mapping[str, float] | None,
        Option(
            Heading.LIMITS,
            "Fail if the --metric of this name is above X. Repeatable.",
            "NAME=X",
            parse=partial(bounds, "max"),
        ),
    ]
    min: Annotated[
        Mapping[str, float] | None,
        Option(
            Heading.LIMITS,
            "Fail if the --metric of this name is below X. Repeatable.",
            "NAME=X",
            parse=partial(bounds, "min"),
        ),
    ]


class LimitOptions(GateOptions, total=False):
    max_kl: Annotated[float | None, Option(Heading.LIMITS, "Fail if the mean KL is above X.", "X")]
    max_increase: Annotated[
        float | None,
        Option(Heading.LIMITS, "Fail if perplexity is more than this far above the reference's.", "PERCENT"),
    ]


class ReferenceOptions(TypedDict, total=False):
    reference_dtype: Annotated[
        str | DType | None,
        Option(Heading.SCORING, "Run the reference in another dtype than the models.", "TYPE", choices=DTYPES),
    ]
    reference_engine: Annotated[
        str | None,
        Option(Heading.SCORING, "Run the reference with another engine than the models.", "NAME", choices=ENGINES),
    ]
    reference_engine_options: Annotated[
        Mapping[str, Value] | None,
        Option(
            Heading.SCORING,
            "A setting of the reference's engine, which then takes no --engine-option. Repeatable.",
            "KEY=VALUE",
            flag="reference-engine-option",
            parse=engine_options,
        ),
    ]


class SelectOptions(TypedDict, total=False):
    """A row must meet the condition and be within all bounds, which are inclusive. `keep` is a share of those rows."""

    keep: Annotated[
        float | None,
        Option(
            Heading.SELECTION,
            "Keep this share of the rows: those with the lowest perplexity, or ratio to the reference's.",
            "PERCENT",
        ),
    ]
    where: Annotated[
        str | None,
        Option(
            Heading.SELECTION,
            "Keep rows that meet a condition on their columns and scores, such as 'tokens > 50'.",
            "SQL",
        ),
    ]
    min_perplexity: Annotated[float | None, Option(Heading.SELECTION, "Keep rows with at least this perplexity.", "X")]
    max_perplexity: Annotated[float | None, Option(Heading.SELECTION, "Keep rows with at most this perplexity.", "X")]
    min_percentile: Annotated[
        float | None, Option(Heading.SELECTION, "Keep rows at or above this percentile of perplexity.", "P")
    ]
    max_percentile: Annotated[
        float | None, Option(Heading.SELECTION, "Keep rows at or below this percentile of perplexity.", "P")
    ]


class RecipeOptions(TypedDict, total=False):
    """They go before the recipe's own keys of the same names."""

    rows: Annotated[int | None, Option(Heading.SET, "Rows in the set. Default: the recipe's.", "N", 1)]
    length: Annotated[int | None, Option(Heading.SET, "Tokens in a row. Default: the recipe's.", "N", 2)]
    samples: Annotated[int | None, Option(Heading.SET, "Take at most N documents for each part of the recipe.", "N", 1)]
    seed: Annotated[
        int | None,
        Option(Heading.SET, "The seed for shuffling and sampling, in the parts that have none of their own.", "N", 0),
    ]


class SetOptions(RecipeOptions, total=False):
    data: Annotated[
        Data | None,
        Option(
            Heading.SET,
            "The text, for the parts that name no source. For exl2, ExLlamaV2's folder standard_cal_data.",
            "SOURCE",
        ),
    ]
    out: Annotated[
        Spec | None,
        Option(
            Heading.SET,
            "Write the set to this .safetensors file. With one --for, it may be that tool's file instead.",
            "FILE",
        ),
    ]
    exports: Annotated[Mapping[str, Spec] | None, Option(Heading.SET, "The file to write for each tool.")]
    overlap: Annotated[
        Data | Sequence[Data] | None,
        Option(Heading.SET, "Warn if the set shares text with this evaluation data. Repeatable.", "SOURCE"),
    ]
    overlap_field: Annotated[
        str | None, Option(Heading.SET, "The column that has the text of --overlap.", "NAME", in_file=False)
    ]
    name: Annotated[
        str | None, Option(Heading.SET, "A name for the set, which --calibration then takes.", "NAME", in_file=False)
    ]


class LayoutOptions(TypedDict, total=False):
    """What a token file holds."""

    protocol: Annotated[
        str | None,
        Option(
            Heading.EXAMPLES,
            "Write examples for supervised fine-tuning, with labels on the responses.",
            "responses",
            choices=["responses"],
        ),
    ]
    length: Annotated[
        int | None,
        Option(
            Heading.TOKENS,
            "Pack the text into rows of N tokens. Examples are cut to N tokens, by default 2048.",
            "N",
            2,
        ),
    ]
    reward_model: Annotated[
        bool, Option(Heading.EXAMPLES, "Write examples for a reward model, from the columns input, output and reward.")
    ]
    bos: Annotated[bool, Option(Heading.EXAMPLES, "Start every example with the BOS token.")]
    eos: Annotated[bool, Option(Heading.EXAMPLES, "End every example with the EOS token, which is a label too.")]


# What each command takes.
class ProjectOptions(LoadOptions, RunOptions): ...


class TraceOptions(ScoreOptions, ReadOptions, ProjectOptions): ...


class CallbackOptions(MetricOptions, TraceOptions): ...


class EvalOptions(GateOptions, ResultOptions, TraceOptions): ...


class CompareOptions(LimitOptions, ReferenceOptions, EvalOptions): ...


class FilterOptions(SelectOptions, TraceOptions): ...


class CalibOptions(SetOptions, TokenFileOptions, ReadOptions, RunOptions): ...


class TokenizeOptions(LayoutOptions, TokenOptions, ReadOptions, RunOptions): ...


class DecodeOptions(TokenFileOptions, RunOptions, total=False):
    skip_bad: Annotated[bool, Option(Heading.READING, "Skip and count malformed rows, instead of stopping.")]


class CheckOptions(_ModelOptions, LoadOptions, _TrustOptions, total=False):
    length: Annotated[
        int | None, Option(Heading.WINDOWS, "Tokens in the longest window. Default: 2048, or 256 on a CPU.", "N", 8)
    ]


class RegisterOptions(PickleOptions, RunOptions): ...
