"""H.264 and HEVC key frames that decoding cannot start from, because an earlier packet changed a parameter set."""

# For each codec: where its configuration keeps the size of a NAL unit's length, how a unit's first byte gives its type
# (shift and mask), and the types of parameter sets.
_SYNTAX = {"h264": (4, 0, 31, (7, 8)), "hevc": (21, 1, 63, (32, 33, 34))}


class ParameterSets:
    """Follows one stream's packets in stored order."""

    def __init__(self, codec: str, configuration: bytes) -> None:
        at, self._shift, self._mask, self._types = _SYNTAX.get(codec, (len(configuration), 0, 0, ()))
        self._length_size = (configuration[at] & 3) + 1 if at < len(configuration) else 0
        self._configuration, self._changed = configuration, set[int]()

    def stands_alone(self, packet: memoryview) -> bool:
        """Whether the configuration and this packet together hold every kind of set as it is now."""
        at, carried = 0, set()
        while self._length_size and (start := at + self._length_size) < len(packet):
            at = start + int.from_bytes(packet[at:start])
            if (kind := packet[start] >> self._shift & self._mask) in self._types:
                carried.add(kind)
                if packet[start:at] not in self._configuration:
                    self._changed.add(kind)
        return self._changed <= carried
