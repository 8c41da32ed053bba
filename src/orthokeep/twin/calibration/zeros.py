"""What each scale reads on an empty belt, as a stop shows it. That is no error of its gain."""

from collections.abc import Mapping
from statistics import median

from orthokeep.twin.calibration.readings import Blocks, scales_in
from orthokeep.twin.messages import Band, Block

_NOTHING = 0.05  # of the largest flow
_LATEST = 5  # blocks
_ALIKE = 1.3  # the ratio within which the scales' shares of their usual flows agree


def zeros_in(blocks: Blocks) -> dict[str, float]:
    """From the last blocks of a stop that have stood still on both sides. Empty if none has."""
    read, stopped = scales_in(blocks), _stopped(blocks)
    still = [read[n] for n in sorted(stopped) if {n - 1, n + 1} <= stopped][-_LATEST:]
    names = {name for own in still for name in own}
    return {name: median(own[name][0] for own in still if name in own) for name in sorted(names)}


def zeroed(blocks: Blocks, zeros: Mapping[str, float]) -> dict[int, dict[str, Block]]:
    """As sound scales would have read them."""
    stopped = _stopped(blocks)

    def corrected(block: Block) -> Block:
        if not block.scale:
            return block
        mean = 0 if block.number in stopped else block.scale[0] - zeros.get(block.node, 0)
        return block.model_copy(update={"scale": (mean, block.scale[1])})

    return {n: {name: corrected(one) for name, one in own.items()} for n, own in blocks.items()}


def _stopped(blocks: Blocks) -> set[int]:
    """Every scale reads next to nothing. In a trickle, each would read its usual share of that."""
    read = {number: own for number, own in scales_in(blocks).items() if own}
    if not read:
        return set()
    largest = {number: max(mean for mean, _ in own.values()) for number, own in read.items()}
    usual = sorted(largest, key=largest.__getitem__)[-min(3, (len(read) + 1) // 2)]

    def trickles(own: Mapping[str, Band]) -> bool:
        full = {name: mean for name, (mean, _) in read[usual].items() if mean > 0}
        shares = [own[name][0] / full[name] for name in own.keys() & full.keys()]
        return len(shares) > 1 and max(shares) < _ALIKE * min(shares)

    low = (number for number, own in largest.items() if own < _NOTHING * largest[usual])
    return {number for number in low if not trickles(read[number])}
