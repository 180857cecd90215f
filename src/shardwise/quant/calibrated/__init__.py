"""Spends a budget of bits where the loss is most curved, and rounds with error compensation."""

from shardwise.quant.calibrated.pipeline import Quantizer, run
from shardwise.quant.calibrated.settings import QuantizeSettings, check
