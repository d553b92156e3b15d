# ruff: noqa: I001

from .encoding import Batch as Batch, Encoded as Encoded
from .encoding import collate as collate, encode_batches as encode_batches
from .events import EventDataset as EventDataset
from .images import Dataset as Dataset
from .labelled import Labelled as Labelled
from .mnist import mnist_splits as mnist_splits, mnist_test as mnist_test
from .mnist import mnist_test_subset as mnist_test_subset, mnist_training as mnist_training
from .options import DataWarning as DataWarning, ReadOptions as ReadOptions
from .sources import load_dataset as load_dataset, load_splits as load_splits
from .splits import Splits as Splits, split as split
