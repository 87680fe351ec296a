"""Whole units in lots, and an account of where every one of them went."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from .catalog import PRODUCTS, lot_id


@dataclass
class Lot:
    id: str
    units: int
    last_day: float
    """On which it can be used; infinite where the product keeps."""


class Stock:
    def __init__(self) -> None:
        self.expired, self.quarantined = Counter[str](), Counter[str]()
        self._shelves: dict[tuple[str, str], list[Lot]] = defaultdict(list)

    def lots(self, location: str, sku: str) -> list[Lot]:
        """In the order of their use: earliest expiry first, and then the oldest."""
        return self._shelves[location, sku]

    def units(self, location: str, sku: str) -> int:
        return sum(lot.units for lot in self.lots(location, sku))

    def receive(self, location: str, sku: str, units: int, day: int) -> None:
        self._shelve(
            location, sku, Lot(lot_id(sku, day), units, day - 1 + (PRODUCTS[sku].shelf_life or math.inf))
        )

    def move(self, source: str, target: str, sku: str, units: int) -> None:
        for lot in self._take(source, sku, units):
            self._shelve(target, sku, lot)

    def use(self, location: str, sku: str, units: int) -> list[Lot]:
        """As many as there are, up to `units`."""
        return self._take(location, sku, units)

    def quarantine(self, location: str, sku: str, lot: str) -> int:
        before = self.units(location, sku)
        self._shelves[location, sku] = [own for own in self.lots(location, sku) if own.id != lot]
        self.quarantined[sku] += (units := before - self.units(location, sku))
        return units

    def expire(self, day: int) -> Counter[str]:
        """Remove what cannot be used after `day`."""
        lost = Counter[str]()
        for (_, sku), lots in self._shelves.items():
            while lots and lots[0].last_day <= day:
                lost[sku] += lots.pop(0).units
        self.expired += lost
        return lost

    def _take(self, location: str, sku: str, units: int) -> list[Lot]:
        lots, taken = self.lots(location, sku), []
        while lots and units:
            taken.append(replace(lots[0], units=min(units, lots[0].units)))
            units -= taken[-1].units
            lots[0].units -= taken[-1].units
            if not lots[0].units:
                lots.pop(0)
        return taken

    def _shelve(self, location: str, sku: str, new: Lot) -> None:
        lots = self.lots(location, sku)
        if same := next((lot for lot in lots if (lot.id, lot.last_day) == (new.id, new.last_day)), None):
            same.units += new.units
        elif new.units:
            lots.append(new)
            lots.sort(key=lambda lot: (lot.last_day, lot.id))
