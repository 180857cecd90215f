"""What lets a model be quantized that does not fit: its blocks read from files, its results put in files, and ranks."""

from shardwise.quant.calibrated.streaming.journal import Journal, open_journal
from shardwise.quant.calibrated.streaming.pager import Pager
from shardwise.quant.calibrated.streaming.ranks import ALONE, Ranks
from shardwise.quant.calibrated.streaming.rounded import RoundedMatrices, joined, named
