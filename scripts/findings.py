"""Print the findings in compute-sanitizer's logs, less one false kind. Exits with 1 if any is left.

`warp_specialize` hands each warp its role in a byte of shared memory. A barrier of the whole block
lies between each write and each read, yet racecheck reports them. That read is the only one on a
kernel's `def` line.
"""

import re
import sys
from pathlib import Path

KERNELS = Path(__file__).parents[1] / "tritongemm/kernels"


def reads_a_role(kernel: str, file: str, line: str) -> bool:
    sources = [source.read_text().splitlines() for source in KERNELS.rglob(file)]
    found = ["".join(lines[int(line) - 1 : int(line)]) for lines in sources]
    return any(text.startswith(f"def {kernel}(") for text in found)


def is_false(report: str) -> bool:
    reads = re.findall(r"Read access at (\w+)\+\w+ in (\S+):(\d+)", report)
    return len(reads) == report.count("Read access") == 1 and reads_a_role(*reads[0])


def main(*logs: Path) -> int:
    text = "\n".join(log.read_text() for log in logs)
    text = re.sub(r"(?m)^=+ (COMPUTE-SANITIZER|(RACECHECK|ERROR) SUMMARY.*)$", "=", text)
    reports = [each.strip() for each in re.split(r"(?m)^=+ ?$", text) if each.strip()]
    findings = [report for report in reports if not is_false(report)]
    print(*dict.fromkeys(findings), sep="\n\n")
    print(f"{len(findings)} findings, and {len(reports) - len(findings)} reads of a role")
    return int(bool(findings))


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
