"""The program that holds llama.cpp. It answers each line of JSON with another, and imports nothing of lossbook.

It is a process of its own because llama.cpp aborts on a failed assertion, and has one log for the whole process.
"""

import ctypes
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

REFUSED = 2  # the exit status when the file or the options are at fault
LOG_INFO, LOG_WARN, LOG_ERROR = 2, 3, 4
GPU_KINDS = (1, 2)  # discrete and integrated
CONTEXT_STEP = 256  # llama.cpp rounds a context up to this
LARGE_VOCABULARY = 160_000
SHARED_LOGITS = 1 << 22  # 16 MiB
FINAL_STATES = b"result_norm"  # llama.cpp's name for what the head reads

ggml = llama.llama_cpp._lib  # the binding has neither devices nor tensors
ggml.ggml_get_name.restype, ggml.ggml_nbytes.restype = ctypes.c_char_p, ctypes.c_size_t

warnings: list[str] = []


def log(level: int, text: bytes, _: object) -> None:
    if level in (LOG_INFO, LOG_WARN, LOG_ERROR):
        os.write(2, text)
    if level == LOG_WARN:
        warnings.append(text.decode(errors="replace").strip())


def refuse(reason: str = "") -> NoReturn:
    print(reason, file=sys.stderr)
    sys.exit(REFUSED)


class Worker:
    def build(self) -> dict[str, Any]:
        ggml.ggml_backend_dev_get.restype, ggml.ggml_backend_dev_get.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
        ggml.ggml_backend_dev_name.restype = ggml.ggml_backend_dev_description.restype = ctypes.c_char_p
        devices = [ctypes.c_void_p(ggml.ggml_backend_dev_get(at)) for at in range(ggml.ggml_backend_dev_count())]
        gpus = [device for device in devices if ggml.ggml_backend_dev_type(device) in GPU_KINDS]
        return {
            "features": llama.llama_print_system_info().decode().replace(" = 1 |", "").strip(),
            "gpus": [ggml.ggml_backend_dev_description(device).decode() for device in gpus],
            "blas": b"BLAS" in map(ggml.ggml_backend_dev_name, devices),
        }

    def tokenize(self, text: str, path: str | None = None) -> dict[str, Any]:
        """With the model that is loaded, or with the vocabulary alone of the one at `path`."""
        if path:
            self._open(path, vocab_only=True)
        data = text.encode()
        ids = (llama.llama_token * (3 * len(data) + 8))()
        count = llama.llama_tokenize(self.vocab, data, len(data), ids, len(ids), False, True)
        return {"ids": ids[:count], "adds_bos": llama.llama_vocab_get_add_bos(self.vocab)}

    def load(self, path: str, settings: dict[str, str], threads: int, gpu: int | None, shared: int) -> dict[str, Any]:
        """`shared` is the descriptor of the file through which logits go back."""
        layers, repack = int(settings["gpu_layers"].replace("all", "-1")), settings["repack"] == "true"
        one_gpu = {"main_gpu": gpu, "split_mode": llama.LLAMA_SPLIT_MODE_NONE} if gpu is not None else {}
        # Repacked weights are a copy, and a mapped file would stay in memory beside it.
        mode = llama.LLAMA_LOAD_MODE_NONE if repack else llama.LLAMA_LOAD_MODE_AUTO
        self._open(path, n_gpu_layers=layers, use_extra_bufts=repack, load_mode=mode, **one_gpu)
        if llama.llama_model_has_encoder(self.model) or llama.llama_model_is_diffusion(self.model):
            refuse("It is not a causal language model. Choose one that predicts the next token.")
        self.params = params = llama.llama_context_default_params()
        ids, asked = llama.llama_vocab_n_tokens(self.vocab), settings["micro_batch"]
        # On a CPU more than 128 tokens are no faster, and llama.cpp holds their logits twice.
        params.n_batch = params.n_ubatch = int(asked) if asked != "auto" else 128 if ids <= LARGE_VOCABULARY else 64
        # For a single token, attention is summed in as many parts as there are threads, which would move the result.
        params.n_threads, params.n_threads_batch = 1, threads
        params.type_k, params.type_v = (getattr(llama, f"GGML_TYPE_{settings[f'{x}_type'].upper()}") for x in "kv")
        params.flash_attn_type = {"auto": -1, "false": 0, "true": 1}[settings["flash_attention"]]
        params.op_offload = layers != 0
        self.batch, self.context, self.size = llama.llama_batch_init(params.n_batch, 0, 1), None, 0
        self.unscaled = int(
            self._entry(f"{self._entry('general.architecture')}.rope.scaling.original_context_length") or 0
        )
        self.file, self.keeps_states, self.states = os.fdopen(shared, "r+b"), False, list[bytes]()
        self.shared = np.memmap(self.file, np.float32, "w+", shape=(min(1024, SHARED_LOGITS // ids), ids))
        return {
            "shape": self.shared.shape,
            "parameters": llama.llama_model_n_params(self.model),
            "context": llama.llama_model_n_ctx_train(self.model),
        }

    def start(self, ids: list[int], outputs: list[bool], keep_states: bool) -> dict[str, Any]:
        """Begin a window, alone in an empty cache."""
        size = -(-len(ids) // CONTEXT_STEP) * CONTEXT_STEP
        # LongRoPE takes its factors by the context's size, so a longer window before this one must not decide that.
        if size > self.size or size <= self.unscaled < self.size or keep_states != self.keeps_states:
            if self.context:
                llama.llama_free(self.context)
            self.params.n_ctx = self.size = size
            self.keeps_states, callback = keep_states, llama.ggml_backend_sched_eval_callback
            self.params.cb_eval = callback(self._observe) if keep_states else callback()
            self.context = llama.llama_init_from_model(self.model, self.params) or refuse()
        llama.llama_memory_clear(llama.llama_get_memory(self.context), True)
        self.rows, self.states = self._decode(ids, outputs), []
        return {}

    def read(self, count: int) -> dict[str, Any]:
        """Put the window's next rows of logits in the shared file."""
        for index in range(count):
            self.shared[index] = next(self.rows)
        return {}

    def read_states(self) -> dict[str, Any]:
        """Once all its logits are read, put the window's states after them in the shared file."""
        self.file.seek(self.shared.nbytes)
        self.file.writelines(self.states)
        self.file.flush()
        return {"bytes": sum(map(len, self.states))}

    def _observe(self, address: int, is_question: bool, _: object) -> bool:
        """llama.cpp asks about each tensor of its graph, and calls again with those that are wanted."""
        tensor = ctypes.c_void_p(address)
        if is_question:
            return bool(ggml.ggml_get_name(tensor) == FINAL_STATES)
        values = ctypes.create_string_buffer(ggml.ggml_nbytes(tensor))
        ggml.ggml_backend_tensor_get(tensor, values, ctypes.c_size_t(0), ctypes.c_size_t(len(values)))
        self.states.append(values.raw)
        return True

    def _decode(self, ids: list[int], outputs: list[bool]) -> Iterator[NDArray[np.float32]]:
        batch, step = self.batch, self.params.n_batch
        for start in range(0, len(ids), step):
            positions = range(start, min(start + step, len(ids)))
            batch.n_tokens = len(positions)
            for at, position in enumerate(positions):
                batch.token[at], batch.pos[at], batch.logits[at] = ids[position], position, outputs[position]
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
            if status := llama.llama_decode(self.context, batch):
                sys.exit(f"llama_decode failed with status {status}.")
            if count := sum(outputs[start : start + step]):
                logits = llama.llama_get_logits(self.context) or refuse("It gives no logits.")
                yield from np.ctypeslib.as_array(logits, (count, self.shared.shape[1]))

    def _open(self, path: str, **settings: Any) -> None:
        params = llama.llama_model_default_params()
        for name, value in settings.items():
            setattr(params, name, value)
        self.model = llama.llama_model_load_from_file(os.fsencode(path), params) or refuse()
        self.vocab = llama.llama_model_get_vocab(self.model)

    def _entry(self, key: str) -> str:
        value = ctypes.create_string_buffer(256)
        llama.llama_model_meta_val_str(self.model, key.encode(), value, len(value))
        return value.value.decode()


def end_with(parent: int) -> None:
    """A load or a batch can take minutes, so the end of the input would come too late."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=end_with, args=[os.getppid()], daemon=True).start()
    answers, worker, callback = os.fdopen(os.dup(1), "w"), Worker(), llama.llama_log_callback(log)
    os.dup2(2, 1)  # whatever a backend prints goes to the log
    llama.llama_log_set(callback, None)
    llama.llama_backend_init()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps([getattr(worker, method)(**arguments), warnings]), file=answers, flush=True)
        warnings.clear()


if __name__ == "__main__":
    main()
