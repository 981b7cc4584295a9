"""Finds fp64 MMAs that may read an accumulator before the last MMA on it has written it.

ptxas can omit that wait across a loop's back edge, and a busy GPU then loses terms of the sum.
On sm_90 an instruction's upper word names the scoreboard that it signals and those it awaits.
"""

import re

_INSTRUCTION = re.compile(r"/\*(\w+)\*/\s+(.*?);\s+/\* 0x\w+ \*/\s+/\* (0x\w+) \*/")
_NO_SCOREBOARD = 7


def _unawaited(path):
    in_flight = []  # (accumulator, scoreboard), oldest first; MMAs finish in order
    for _, text, word in path:
        allowed = {board: 0 for board in range(6) if word >> (52 + board) & 1}
        if counted := re.search(r"DEPBAR.LE SB(\d), (\w+)", text):
            allowed[int(counted[1])] = int(counted[2], 0)
        for board, count in allowed.items():
            signalling = [i for i, (_, own) in enumerate(in_flight) if own == board]
            if len(signalling) > count:
                del in_flight[: signalling[-1 - count] + 1]
        if mma := re.match(r"DMMA\S* (R\d+),.* (R\d+|RZ)", text):
            if any(written == mma[2] and board != _NO_SCOREBOARD for written, board in in_flight):
                yield text
            in_flight.append((mma[1], word >> 46 & 7))


def unawaited_mmas(sass):
    program = [(int(at, 16), text, int(word, 16)) for at, text, word in _INSTRUCTION.findall(sass)]
    found = []
    for end, text, _ in program:
        if (branch := re.search(r"BRA.* (0x\w+)", text)) and (start := int(branch[1], 16)) < end:
            found += _unawaited(2 * [line for line in program if start <= line[0] <= end])
    return found
