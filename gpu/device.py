"""The operations that the decoder is written in. gpu/cpu says what each means, and gpu/cuda makes it fast."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Generic, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .attention import ORDINARY, AttentionOptions, AttentionShape
from .batch import A, AttentionWork, Batch, BatchWriter
from .delta_net import DeltaNetWeights
from .driver import Graph
from .formats.base import Weight, WeightFormat
from .kv_cache import KvFormat, LayerCache
from .lora import Lora, LoraCapacity, Segments
from .norm import Norm as Norm
from .norm import Sandwich
from .routing import ASSIGNMENT, EXPERT_TILE, ExpertRouting, Router, max_expert_tiles
from .spans import Span
from .tables import SETTINGS, Tables

if TYPE_CHECKING:
    from .vision import VisionOperations

# A device's own array type. It has `shape`, `dtype`, `len`, `view`, and indexing along the first axis.
Array = Any
# A device's own form of a weight matrix. It has `outputs`, `inputs`, `bias` (an Array or None), the
# `format` that it was loaded in, and a `shape` that is equal between matrices which run the same code.
# A stack holds one matrix of each of a layer's experts. Where a plain matrix is expected, it is the first.
Matrix = Any
ReadExpert = Callable[[int], tuple[Weight, Weight, Weight]]  # gate, up and down


@dataclass(frozen=True, slots=True)
class Capacity:
    """The most that a device will be asked to do at once. It sizes its workspaces from this, once."""

    rows: int  # tokens in a step
    slots: int  # running requests
    samples: int  # rows of logits: see `Span`
    hidden: int
    attention: tuple[AttentionShape, ...]  # each that the model has
    vocab_size: int
    experts: int = 0  # in a layer's stack
    top_k: int = 1  # of them, for each token
    quantized_inputs: int = 0  # the most that a matmul quantizes for one token, over all of its experts
    batch_invariant: bool = False  # whether a row's bits must not depend on the other rows of its step
    pools: bool = False  # whether a step's result is an embedding for each slot: see `Device.pool`
    sandwiched: bool = False  # whether the model needs `sandwich_norm` or `softcap`
    delta_key_heads: int = 0  # of a gated delta net, if the model has one
    delta_value_heads: int = 0  # a multiple of them
    gated_attention: bool = False  # see `Device.attend`
    shared_expert: bool = False  # see `SharedExpert`
    router: Router = field(default_factory=Router)  # with no arrays, for the self-check
    lora: LoraCapacity | None = None  # if the server has adapters


@dataclass(frozen=True, slots=True)
class KernelNeeds:
    """All that decides which kernels a rank loads."""

    dtype: np.dtype[Any]
    capacity: Capacity
    formats: Collection[WeightFormat]
    kv_bits: Sequence[int]
    encoder_head_sizes: Collection[int] = ()
    sharded: bool = False
    dynamic_resolution: bool = False  # of the encoder
    speculates: bool = False


class Epilogue(Enum):
    """What a matmul does with its fp32 sums. All but PARTIAL add the matrix's bias first."""

    ACTIVATION = auto()  # out = sums, in the activations' type
    SWIGLU = auto()  # out = silu(gate) * up, for a gated matrix
    FLOAT = auto()  # out = sums, in fp32. Its rows are padded to an even length.
    RESIDUAL = auto()  # out += sums, in fp32
    PARTIAL = auto()  # out = sums, in fp32, for `add_norm` to finish
    GEGLU = auto()  # out = gelu(gate) * up, with GELU by its tanh form
    CLAMPED_SWIGLU = auto()  # out = g sigmoid(1.702 g) (u + 1), of g = min(gate, 7) and u = up within ±7

    @property
    def gated(self) -> bool:
        """Whether it is a gate's activation, which takes a gated matrix and halves its outputs."""
        return self in (Epilogue.SWIGLU, Epilogue.GEGLU, Epilogue.CLAMPED_SWIGLU)

    @property
    def gives_activations(self) -> bool:
        """If not, `out` is in fp32."""
        return self is Epilogue.ACTIVATION or self.gated


@dataclass(frozen=True, slots=True)
class Normed(Generic[A]):
    """RMSNorm of the residual, not yet computed, so that the matmul which takes it can fuse it."""

    residual: A
    norm: Norm[A]
    row_indices: A | None = None  # int32: take only these rows


@dataclass(frozen=True, slots=True)
class TablePart(Generic[A]):
    """For a rank that holds only some rows of the embedding."""

    tokens: A  # int32, of each row of the step
    first: int  # the token in the first row that it holds
    own: range  # the tokens that it looks up; the others' embeddings are zeros here


@dataclass(frozen=True, slots=True)
class SharedExpert:
    """An expert that every row takes. Its weight is the sigmoid of the logit after the routed experts'."""

    logits: Array  # as in `Mixture`
    outputs: Array  # float32 [rows][hidden]


@dataclass(frozen=True, slots=True)
class Mixture:
    """How a step's rows choose their experts, and room to work in, which a device may use as it likes."""

    logits: Array  # float32 [rows][experts, and 1 for a shared one, padded to an even number]
    counts: Array  # of the batch
    router: Router[Array]
    routes: ExpertRouting[Array]
    gated: Array  # activations [rows * top_k][the experts' width]
    outputs: Array  # float32 [rows * top_k][hidden]
    shared_outputs: Array | None = None
    activation: Epilogue = Epilogue.SWIGLU

    @property
    def shared(self) -> SharedExpert | None:
        return None if self.shared_outputs is None else SharedExpert(self.logits, self.shared_outputs)


@dataclass(frozen=True, slots=True)
class MatmulUse:
    """A loaded matrix, the weights that it came from, and how the decoder multiplies by it."""

    matrix: Matrix
    parts: Sequence[Weight]
    epilogues: tuple[Epilogue, ...]
    max_rows: int
    normed: bool = False  # whether its input may be `Normed`
    expert_parts: Callable[[int], Sequence[Weight]] | None = None  # of a stack. `parts` are expert 0's.
    name: str = ""  # of the projection
    lacks_shared: bool = (
        False  # of a stack: the capacity counts a shared expert in it, which had to run apart
    )


class Device(Protocol):
    """Operations are enqueued and run in order. None of them allocates or waits, so all can be captured."""

    description: str
    capacity: Capacity
    dtype: np.dtype[Any]  # of activations. The residual, the logits and every sum are float32.
    kv_dtype: np.dtype[Any]  # of an unpacked KV cache
    pads_steps: bool  # to the next of a few sizes of graph. If not, every size has its own.
    is_reference: bool  # NumPy is what the others are checked against, and has no self-check or graphs
    workaround: str  # advice for a user whose self-check has failed

    @property
    def attention_work(self) -> AttentionWork: ...

    @property
    def vision(self) -> VisionOperations[Array]: ...

    def fingerprint(self) -> object:
        """Of the code that it runs, and what that runs on. A self-check result holds while this is equal."""

    def set_overlap(self, wanted: bool) -> bool:
        """Turn programmatic dependent launch on, if the device has it, or off. Returns whether it is on."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array: ...

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array: ...

    def scratch(self) -> AbstractContextManager[None]:
        """What is allocated within the block is freed at its end."""

    def write(self, array: Array, values: NDArray[Any]) -> None:
        """Enqueue a copy to the device. The caller may change `values` at once."""

    def start_read(self, array: Array) -> Callable[[], NDArray[Any]]:
        """Enqueue a copy of a step's samples to the host. The result waits for it. Two may be outstanding."""

    def read(self, array: Array) -> NDArray[Any]:
        """Wait for all work so far, and return a copy."""

    def copy(self, source: Array, out: Array) -> None:
        """Rows of float32, within the device: an image's embeddings, into the residual."""

    def capture(self, enqueue: Callable[[], None]) -> Graph: ...

    def load_matrix(
        self, parts: Sequence[Weight], *, gated: bool = False, on_host: bool = False, of_encoder: bool = False
    ) -> Matrix:
        """One matrix with the outputs of all the parts. A gated one has two parts: gate and up.

        With `on_host` it stays in the host's memory. A vision encoder's matrix only ever takes one whole
        image tile, so its bits depend on no batch, and --batch-invariant leaves it alone.
        """

    def load_experts(self, count: int, read: ReadExpert) -> tuple[Matrix, Matrix]:
        """A gated stack, and one of the downs. The experts share one format, and all or none have biases."""

    def gather(
        self,
        batch: Batch,
        tables: Tables,
        embedding: Matrix,
        out: Array,
        part: TablePart | None = None,
        *,
        scale: float = 1.0,
    ) -> None:
        """Begin a step: enter its new pages and drafts, and set each row of `out` to scale * embedding."""

    def row_tokens(self, batch: Batch, tables: Tables, out: Array) -> None:
        """The token of each row, for a `TablePart` or `accept`."""

    def join_logits(self, parts: Array, width: int, vocab: int, out: Array) -> None:
        """From [ranks * samples] rows to whole ones. Rank r's begin at min(r * width, vocab - width)."""

    def convert(self, source: Array, out: Array) -> None:
        """From float32 to bfloat16, or back."""

    def matmul(self, x: Array | Normed, matrix: Matrix, out: Array, epilogue: Epilogue) -> None:
        """x @ matrix.T, into `out` as the epilogue says."""

    def add_lora(
        self,
        x: Array | Normed,
        lora: Lora,
        segments: Segments,
        sums: Array,
        out: Array,
        epilogue: Epilogue,
    ) -> None:
        """out = epilogue(sums + scale * B A x), by each row's own adapter. A row may have none.

        It follows the matmul that left `sums`, with any bias, in the order of the device's own matrix.
        Nothing may come between them, as on a card they overlap. For a FLOAT or a PARTIAL, `sums` is `out`.
        """

    def mix_experts(
        self, x: Normed, gate_up: Matrix, down: Matrix, mixture: Mixture, out: Array, epilogue: Epilogue
    ) -> None:
        """Each row's sum over its top-k experts of routing weight * down(gated unit of gate x and up x).

        A shared expert is added. It is written as a RESIDUAL or a PARTIAL, and either has the experts'
        biases. A device may fuse the operations below, which it stands for.
        """

    def route(self, logits: Array, counts: Array | None, routes: ExpertRouting, router: Router) -> None:
        """Assign each row to its top-k experts, but for the padding past a batch's `counts`."""

    def matmul_experts(
        self, x: Array | Normed, stack: Matrix, routes: ExpertRouting, out: Array, epilogue: Epilogue
    ) -> None:
        """A grouped GEMM: multiply each sorted row (see routing.py) by its expert's matrix.

        An array `x` has sorted rows. A `Normed` has the step's rows, and each sorted row reads its source.
        """

    def combine(
        self,
        outputs: Array,
        routes: ExpertRouting,
        out: Array,
        epilogue: Epilogue,
        shared: SharedExpert | None = None,
    ) -> None:
        """Each row's sum of routing weight * output over its assignments, as a RESIDUAL or a PARTIAL."""

    def add_norm(self, partial: Array, bias: Array | None, residual: Array, norm: Norm, out: Array) -> None:
        """residual += partial + bias, then out = RMSNorm(residual)."""

    def sandwich_norm(
        self,
        partial: Array,
        bias: Array | None,
        sandwich: Sandwich,
        residual: Array,
        norm: Norm | None,
        out: Array | None,
    ) -> None:
        """`add_norm`, for a block whose output is normed. `partial` has the rows of each branch in turn.

        The bias is the first branch's. With no `norm` and `out` it only adds. It may spoil `partial`.
        """

    def softcap(self, logits: Array, cap: float) -> None:
        """logits = cap * tanh(logits / cap). One that is not finite stays so."""

    def pool(self, x: Normed, ranges: Array, out: Array) -> None:
        """out[i] = the sum of x's rows from ranges[i][0] up to ranges[i][1], in float32."""

    def reorder(self, x: Array | Normed, order: Array, out: Array) -> None:
        """Permute the columns: out = x[:, order]."""

    def join(self, parts: Sequence[Array], out: Array, epilogue: Epilogue, first_up: int = 0) -> None:
        """From float32: out = the parts side by side, or with a gated epilogue, that of gate and up.

        Up may be wider than gate, and its columns from `first_up` on are then taken.
        """

    def attend(
        self,
        batch: Batch,
        tables: Tables,
        qkv: Array,
        rope: Array,
        cache: LayerCache,
        out: Array,
        norm: Norm | None = None,
        options: AttentionOptions = ORDINARY,
    ) -> None:
        """Rotate queries and keys, append keys and values to `cache`, and attend causally over it.

        `norm` is QK norm, which comes first. Its gain has a row for queries, one for keys, and a third if
        values are normed too. The width of `qkv` says what a row holds:

            q              nothing is appended: an earlier layer has filled `cache`
            q, k           values are made from the keys, as those were before their norm and RoPE
            q, k, v
            q, k, v, gate  the sigmoid of a query head's gate multiplies its output
        """

    def attend_latent(
        self,
        batch: Batch,
        tables: Tables,
        absorbed: Array,
        q: Array,
        kv: Array,
        rope: Array,
        cache: LayerCache,
        out: Array,
        norm: Norm,
        options: AttentionOptions,
        adjacent: bool = True,
    ) -> None:
        """As `attend`, over one latent and one turned key for each token: see latent_cache.py.

        A head's query is its part of `absorbed`, and the last TURNED of its part of `q`. A row of `kv` ends
        in the latent, before `norm`, and the key. RoPE's pairs are `adjacent`, or else half a key apart.
        """

    def matmul_heads(self, x: Array, weights: Array, out: Array) -> None:
        """Each head by its own matrix, which may take only the first of the head's part of a row of `x`.

        `weights` is [heads][outputs][inputs], in `kv_dtype`. Both sizes are multiples of 16.
        """

    def delta_net(
        self, batch: Batch, qkvz: Array, ab: Array, weights: DeltaNetWeights, pool: Array, out: Array
    ) -> None:
        """The gated delta net between its projections, which also advances each span's state in `pool`.

        A row of `qkvz` has the q of every key head, then their k, then the v of every value head, then their
        z. A row of `ab`, in float32, has the a of every value head, then their b. See delta_net.py.
        """

    def sample(
        self, batch: Batch, tables: Tables, logits: Array, samples: Array, *, known: int, plain: bool
    ) -> None:
        """Fill a SAMPLE for each row of logits, and store each sampled token in its slot.

        Only the first `known` ids are sampled. `plain` promises that every request `is_plain`.
        """

    def accept(self, batch: Batch, read: Array, samples: Array, rejected: Array) -> None:
        """Mark as REJECTED each sample that follows a wrong draft, and count them for each slot.

        `read` has the `row_tokens` from before sampling. A draft is wrong unless the row before sampled it.
        """

    def rewind(self, batch: Batch, rejected: Array, *, padded: bool) -> None:
        """Move each span back by its slot's count. If `padded`, it keeps its rows and only ends earlier."""

    def hidden_states(
        self,
        batch: Batch,
        tables: Tables,
        values: Array,
        pool: Array,
        *,
        storing: bool,
        sampled: bool = False,
    ) -> None:
        """Copy rows, or the `sampled` ones, to or from their positions in [pages][PAGE_TOKENS][hidden]."""


def upload(device: Device, values: NDArray[Any]) -> Array:
    array = device.empty(values.shape, values.dtype)
    device.write(array, values)
    return array


def empty_routes(device: Device, experts: int, rows: int, top_k: int) -> ExpertRouting:
    """Take the `first` rows for a step."""
    sorted_rows = rows * top_k
    assignments, sources = device.empty((rows, top_k), ASSIGNMENT), device.empty((sorted_rows,), np.int32)
    expert_tiles = device.empty((max_expert_tiles(experts, sorted_rows),), EXPERT_TILE)
    return ExpertRouting(experts, assignments, sources, expert_tiles)


def upload_tables(
    device: Device, tokens: NDArray[Any], pages: NDArray[Any], settings: NDArray[Any] | None = None
) -> Tables:
    """Slots that are filled in advance, for work outside the engine. With no `settings`, they are zeros."""
    rows = np.zeros(len(tokens), SETTINGS) if settings is None else settings
    return Tables(*(upload(device, each) for each in (tokens.astype(np.int32), pages.astype(np.int32), rows)))


def upload_format(device: Device, format: KvFormat) -> KvFormat:
    arrays = (None if each is None else upload(device, each) for each in (format.scales, format.centres))
    return KvFormat(format.bits, *arrays)


def upload_batch(device: Device, spans: Sequence[Span], work: AttentionWork, slot_pages: int) -> Batch:
    """A step in a buffer of its own, for checks and benchmarks that run one operation."""
    rows = sum(span.stop - span.start for span in spans)
    writer = BatchWriter(work.most(rows, len(spans), rows), slot_pages)
    extent, _ = writer.write(spans, work)
    return extent.of(writer.views(upload(device, writer.buffer)))
