"""Print the findings in compute-sanitizer's logs, less two false kinds. Exits with 1 if any remain.

- `warp_specialize` hands each warp its role in a byte of shared memory. A barrier of the whole
  block lies between each write and each read, yet racecheck reports them. That read is the only
  one on a kernel's `def` line.
- A warp reads a stage's block scales, passes `bar.warp.sync`, and releases the stage from one lane.
  ptxas drops that barrier, since the warp cannot have diverged. So racecheck orders only that
  lane's reads before the next copy into the stage.
"""

import re
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "tritongemm"


def lines_up_to(folder: str, file: str, line: str) -> list[list[str]]:
    """For each file of this name that has this line."""
    sources = [source.read_text().splitlines() for source in (PACKAGE / folder).rglob(file)]
    return [lines[: int(line)] for lines in sources if len(lines) >= int(line)]


def reads_a_role(kernel: str, file: str, line: str) -> bool:
    return any(x[-1].startswith(f"def {kernel}(") for x in lines_up_to("kernels", file, line))


def is_within(function: str, file: str, line: str) -> bool:
    sources = ("\n".join(lines) for lines in lines_up_to("device", file, line))
    return any(re.findall(r"(?m)^def (\w+)", text)[-1:] == [function] for text in sources)


def is_false(report: str) -> bool:
    reads, writes = (
        re.findall(rf"{kind} access at (\w+)\+\w+ in (\S+):(\d+)", report)
        for kind in ("Read", "Write")
    )
    if not reads or len(reads) != report.count("Read access"):
        return False
    if len(reads) == 1 and reads_a_role(*reads[0]):
        return True
    is_copy = len(writes) == report.count("Write access") == 1
    is_copy = is_copy and is_within("copy_words", *writes[0][1:])
    return is_copy and all(is_within("update", *read[1:]) for read in reads)


def main(*logs: Path) -> int:
    text = "\n".join(log.read_text() for log in logs)
    text = re.sub(r"(?m)^=+ (COMPUTE-SANITIZER|(RACECHECK|ERROR) SUMMARY.*)$", "=", text)
    reports = [each.strip() for each in re.split(r"(?m)^=+ ?$", text) if each.strip()]
    findings = [report for report in reports if not is_false(report)]
    print(*dict.fromkeys(findings), sep="\n\n")
    print(f"{len(findings)} findings, and {len(reports) - len(findings)} known to be false")
    return int(bool(findings))


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
