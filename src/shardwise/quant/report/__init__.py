"""What quantizing did to each matrix, and what it cost."""

import os
import re
from collections import defaultdict
from typing import Any

from shardwise.errors import ConfigError
from shardwise.formats import UNIT
from shardwise.quant.report.entries import ReportData
from shardwise.quant.report.table import table


class QuantizationReport(ReportData):
    """`print` it for a table."""

    def __str__(self) -> str:
        return table(self)

    def __repr__(self) -> str:
        return f"<QuantizationReport of {len(self.matrices)} matrices at {self.bits_per_weight:.4g} bits a weight>"

    def save_picture(self, path: str | os.PathLike[str]) -> None:
        """Curvature and bits by layer, as PNG, SVG or PDF: the name's ending decides."""
        from shardwise.quant.report.picture import save_picture

        save_picture(self, path)

    def moq_groups(self, start_bits: int = 8, period: int = 100) -> dict[str, Any]:
        """A `different_groups` block with which MoQ trains each matrix down to the format that it has here."""
        if type(start_bits) is not int or not 2 <= start_bits <= 16 or type(period) is not int or period < 1:
            raise ConfigError(
                f"start_bits is {start_bits!r} and period is {period!r}. Give 2 to 16 bits, and 1 or more steps."
            )
        modules = defaultdict(list)
        for matrix in self.matrices:
            pattern = f"^{re.escape(matrix.name.removesuffix('.weight'))}$"
            modules[matrix.bits, max(matrix.group_size, UNIT), matrix.symmetric].append(pattern)
        groups = {}
        for (bits, size, symmetric), patterns in sorted(modules.items()):
            params: dict[str, Any] = {"start_bits": max(start_bits, bits), "target_bits": bits}
            params |= {"quantization_period": period, "group_size": size}
            params |= {"quantization_type": "symmetric" if symmetric else "asymmetric"}
            groups[f"int{bits}_g{size}{'' if symmetric else '_asymmetric'}"] = {"params": params, "modules": patterns}
        return groups
