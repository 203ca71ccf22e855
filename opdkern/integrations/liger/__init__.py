"""Liger-Kernel's fused linear losses on our ops, with its signatures and objectives. Liger need not be installed."""

from opdkern.integrations.liger.grpo import LigerFusedLinearGRPOLoss
from opdkern.integrations.liger.jsd import LigerFusedLinearJSD, LigerFusedLinearJSDLoss

__all__ = ["LigerFusedLinearGRPOLoss", "LigerFusedLinearJSD", "LigerFusedLinearJSDLoss"]
