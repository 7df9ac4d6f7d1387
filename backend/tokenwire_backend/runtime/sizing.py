"""How much memory the cache gets, and the messages for when something cannot fit."""

from collections.abc import Callable

from tokenwire.errors import SetupError
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.runtime.device import Device, MemoryInfo
from tokenwire_backend.runtime.inputs import StepLimits

# A CPU shares its memory with the rest of the machine, so by default its cache holds only this many tokens,
# or one full context if that is more.
CPU_CACHE_TOKENS = 16384
_GRAPH_ALLOWANCE = 512 << 20  # for the graphs themselves: they are captured after the cache exists, too late to profile
_STATE_SHARE = 1 / 4  # the most that recurrent state takes of the memory that the weights leave
_MIN_SAVED_STATES = 64


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:.1f} MiB"


def require_host_memory(num_bytes: int, purpose: str) -> None:
    """For a server that is running: it must not be killed for taking more memory than there is."""
    if num_bytes > (free := Device().memory().free) * 0.9:
        raise SetupError(
            f"{purpose} would take {format_bytes(num_bytes)} of host memory, and {format_bytes(free)} is free"
        )


def count_state_slots(device: Device, limits: StepLimits, state_bytes: int) -> int:
    """Slots of recurrent state: enough for every sequence and its drafts, and for saved states, if those fit.

    With fewer, fewer sequences run at once. Two are the least that can go on from a saved state.
    """
    wanted = limits.max_seqs * (1 + limits.max_drafts) + max(_MIN_SAVED_STATES, 2 * limits.max_seqs)
    return max(2, min(wanted, int(device.spare_bytes * _STATE_SHARE) // state_bytes))


class MemoryBudget:
    """What this rank may use: its share of the device, but no more than was free before it loaded anything."""

    def __init__(self, device: Device, options: EngineOptions, sharers: int = 1) -> None:
        self._device = device
        self._options = options
        total, free = device.memory()
        self._start = MemoryInfo(total // sharers, free // sharers)
        self._limit = min(int(self._start.total * options.gpu_memory_utilization), self._start.free)
        self._weight_bytes = 0

    def reserve_weights(self, weight_bytes: int) -> None:
        self._weight_bytes = weight_bytes
        self._device.spare_bytes = self._limit - weight_bytes
        if weight_bytes > self._limit:
            raise SetupError(f"the weights need {format_bytes(weight_bytes)}, but {self._explain()}. {self._advice()}")

    def cache_blocks(self, block_bytes: int, context: int, largest_step: Callable[[], None] | None) -> int:
        """Without `largest_step` nothing is profiled, so on a GPU the result is an upper bound."""
        options, block_bytes = self._options, max(block_bytes, 1)  # a stage may have no layer with a cache
        if self._device.asynchronous and largest_step:
            scratch = self._device.scratch_bytes(largest_step)
            used = self._start.free - self._device.memory().free + scratch
            # Graphs take their scratch memory from a pool of their own, which eager steps cannot use.
            used += 0 if options.enforce_eager else scratch + _GRAPH_ALLOWANCE
        else:
            used = self._weight_bytes + self._device.untouched_bytes
        room = self._limit - used
        fitting = room // block_bytes

        if options.num_gpu_blocks_override is not None:
            flag, blocks = "--num-gpu-blocks-override", options.num_gpu_blocks_override
        elif options.kv_cache_memory_bytes is not None:
            flag, blocks = "--kv-cache-memory-bytes", options.kv_cache_memory_bytes // block_bytes
            if blocks < 1:
                raise SetupError(f"{flag} must be at least {block_bytes}, the size of one block")
        elif fitting < 1:
            raise SetupError(
                f"no memory is left for the cache: the weights and a step need {format_bytes(used)}, and "
                f"{self._explain()}. {self._advice()}"
            )
        elif self._device.asynchronous:
            return fitting
        else:
            return min(fitting, -(-max(context, CPU_CACHE_TOKENS) // options.block_size))
        # A size that a flag asks for may exceed --gpu-memory-utilization, but not the free memory.
        if blocks * block_bytes > self._start.free - used:
            raise SetupError(
                f"{flag} asks for a cache of {format_bytes(blocks * block_bytes)}, but only "
                f"{format_bytes(self._start.free - used)} is free beside the weights: lower it, or leave it out"
            )
        return blocks

    def _explain(self) -> str:
        return (
            f"{self._device.name} has room for {format_bytes(self._limit)} ({format_bytes(self._start.free)} free of "
            f"{format_bytes(self._start.total)}, with --gpu-memory-utilization {self._options.gpu_memory_utilization})"
        )

    def _advice(self) -> str:
        return (
            "Try --quantization int8, a 16-bit --dtype, a higher --gpu-memory-utilization, "
            "more GPUs with --tensor-parallel-size or --pipeline-parallel-size, or a lower --max-num-batched-tokens"
        )


def fit_context(options: EngineOptions, context: int, num_blocks: int, block_bytes: int) -> int:
    """The cache must hold one whole context, or a request could never finish."""
    tokens = num_blocks * options.block_size
    if options.max_model_len is not None and context > tokens:
        needed = -(-context // options.block_size) * block_bytes
        raise SetupError(
            f"--max-model-len {context} needs a cache of {format_bytes(needed)}, but it has "
            f"{format_bytes(num_blocks * block_bytes)}, which holds {tokens} tokens. Lower --max-model-len, or make "
            "room with --gpu-memory-utilization, --kv-cache-memory-bytes, --num-gpu-blocks-override, "
            "--kv-cache-dtype fp8, --quantization int8 or --tensor-parallel-size"
        )
    return min(context, tokens)
