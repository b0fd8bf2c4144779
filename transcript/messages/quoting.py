"""A caller's value as an error message quotes it, whatever its size."""

import reprlib


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        """Python refuses to spell an integer of thousands of digits."""
        return super().repr_int(x, level) if x.bit_length() < 1000 else "<a huge integer>"


brief = _Brief().repr
