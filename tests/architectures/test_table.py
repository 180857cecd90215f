from tests.architectures.shrinking import CLASSES
from tests.architectures.sweep import cases
from tests.architectures.table import read_table


def test_the_table_and_the_sweep_have_every_registered_class():
    assert read_table().keys() == CLASSES.keys()
    assert len(cases("a", "z")) == len(CLASSES)


def test_nine_in_ten_of_those_that_transformers_trains_train_resume_and_export():
    trainable = [row for row in read_table().values() if row.is_trained_by_transformers]
    assert sum(row.is_trained_by_us for row in trainable) >= 0.9 * len(trainable)
