"""Print the findings in compute-sanitizer's logs, less one false kind. Exits with 1 if any is left.

`warp_specialize` hands each warp its role in shared memory, and under Triton 3.6 some of its
arguments too. A barrier of the whole block lies between each write and each read, yet racecheck
reports them. The role's read is the only one on a kernel's `def` line, and the call's own line has
no other access.
"""

import re
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "tritongemm"


def source_line(folder: str, file: str, line: str) -> str:
    source = PACKAGE / folder / file
    lines = source.read_text().splitlines() if source.is_file() else []
    return "".join(lines[int(line) - 1 : int(line)])


def is_false(report: str) -> bool:
    accesses = re.findall(r"(Read|Write) access at (\w+)\+\w+ in (\S+):(\d+)", report)
    reads = [place for kind, *place in accesses if kind == "Read"]
    if not reads or len(accesses) != report.count(" access at "):
        return False
    kernel, *place = reads[0]
    if len(reads) == 1 and source_line("kernels", *place).startswith(f"def {kernel}("):
        return True
    return all("gl.warp_specialize(" in source_line("device", *each[2:]) for each in accesses)


def main(*logs: Path) -> int:
    text = "\n".join(log.read_text() for log in logs)
    text = re.sub(r"(?m)^=+ (COMPUTE-SANITIZER|(RACECHECK|ERROR) SUMMARY.*)$", "=", text)
    reports = [each.strip() for each in re.split(r"(?m)^=+ ?$", text) if each.strip()]
    findings = [report for report in reports if not is_false(report)]
    print(*dict.fromkeys(findings), sep="\n\n")
    print(f"{len(findings)} findings, and {len(reports) - len(findings)} hand-offs of a role")
    return int(bool(findings))


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
