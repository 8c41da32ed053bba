"""Dealing look-alikes to the browsers, so that no two operators are asked about one object."""

import time
from collections.abc import Iterable
from threading import Lock
from typing import NamedTuple

from orthokeep.vision.data.scaling import Size

HAND = 8  # cards

_LEASE = 20.0  # seconds after a browser's last request, for which its cards stay its own


class Card(NamedTuple):
    frame: str
    size: Size
    box: tuple[float, ...]


class Dealer:
    """A frame is in one hand, and once: two boxes in it may be one object."""

    def __init__(self) -> None:
        self._hands, self._lock = dict[str, tuple[float, set[str]]](), Lock()

    def deal(self, by: str, held: list[Card], offered: Iterable[Card]) -> list[Card]:
        with self._lock:
            now, hand = time.monotonic(), held[:HAND]
            others = {n: one for n, one in self._hands.items() if n != by and one[0] > now}
            taken = {one.frame for one in hand}.union(*(frames for _, frames in others.values()))
            for card in offered if len(hand) < HAND else ():
                if card.frame not in taken:
                    hand.append(card)
                    taken.add(card.frame)
                if len(hand) == HAND:
                    break
            self._hands = others | {by: (now + _LEASE, {one.frame for one in hand})}
            return hand
