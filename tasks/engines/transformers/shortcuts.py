"""Change a model that the engine owns so that it runs faster, keeping only the changes that pass the self-check."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from lossbook.tasks.engines.transformers import attention, norms
from lossbook.tasks.engines.transformers.body import Body
from lossbook.tasks.engines.transformers.cpu import layers
from lossbook.tasks.engines.transformers.cpu.threads import worker_count
from lossbook.tasks.engines.transformers.other_attention import usual_attention
from lossbook.tasks.engines.transformers.self_check import SelfCheck, succeeds


def drop_flash_attention(body: Body) -> None:
    """It is the one shortcut that loading takes."""
    if body.kernel.startswith("flash_attention"):
        body.model.set_attn_implementation(usual_attention(body.model))


def pack_windows(body: Body, check: SelfCheck, *, share: bool) -> tuple[bool, bool]:
    """Whether windows can be in one row, and whether they can also `share` their prefixes there.

    Recurrent layers and position biases carry state across, and fail both. A model that counts positions along the row
    fails the second.
    """
    attention.register()
    sharing = False

    def change(undo: ExitStack) -> bool:
        if body.kernel == "sdpa":
            undo.callback(body.model.set_attn_implementation, "sdpa")
            body.model.set_attn_implementation(attention.NAME)
        return body.kernel == attention.NAME or body.kernel.startswith("flash_attention")

    def holds() -> bool:
        nonlocal sharing
        sharing = share and check.shares_prefixes()
        # That batch has windows that share nothing too, but it never runs an installed FlashAttention.
        packs = (sharing and body.kernel == attention.NAME) or check.holds(packed=True)
        return packs and check.keeps_apart()

    # Models with chunked attention also scale it by the place in the row, too far out for the self-check to see.
    chunked = getattr(body.config, "attention_chunk_size", None)
    packing = not chunked and _keep(change, holds)
    return packing, packing and sharing


def speed_up_layers(body: Body, check: SelfCheck) -> str:
    """Returns a name for the layers in use."""
    model, head = body.model, body.output

    def holds() -> bool:
        return check.holds(alone=True)

    def fuse(undo: ExitStack) -> bool:
        return layers.fuse_activations(model, holds, undo)

    fused_norms = body.device.type != "mps" and _keep(lambda undo: norms.fuse_norms(model, undo), holds)
    suffix = ", fused norms" if fused_norms else ""
    for name in layers.PRODUCTS:
        if _keep(partial(layers.swap_linears, model, head, products=name), holds):
            return (f"{name}, fused" if _keep(fuse, holds) else name) + suffix
    return "torch" + suffix


def count_workers(body: Body) -> int:
    """More than one only where a forward pass writes nothing to the model, as offloading and some RoPEs do."""
    hooked = not all(
        layers.is_plain(one) or layers.is_fused(one) or norms.is_fused(one) for one in body.model.modules()
    )
    stateful = hooked or body.limits.rope_switches or body.limits.dynamic_rope
    foreign = getattr(body.model, "is_quantized", False) or hasattr(body.config, "auto_map")
    return 1 if body.device.type != "cpu" or stateful or foreign else worker_count()


def _keep(change: Callable[[ExitStack], bool], holds: Callable[[], bool]) -> bool:
    with ExitStack() as undo:
        if succeeds(lambda: change(undo)) and holds():
            undo.pop_all()
            return True
    return False
