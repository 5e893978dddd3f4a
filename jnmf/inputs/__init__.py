"""What users pass in, on the host: checks, errors, and tables with their names. Knows nothing of fits."""

from .checks import (
    all_non_negative,
    as_real,
    float_type,
    non_negative,
    out_of_range,
    read_key,
    scalar,
    whole_number,
)
from .errors import AbsentFeaturesWarning, EntryError, NameMatchError, UnobservedWarning, listed, numbered
from .indices import SparseIndexError, check_indices, check_pointers
from .kinds import Factors, HostMatrix, KeyLike, MatrixLike, PathLike
from .names import NO_NAMES, Names, places, taken
from .tables import (
    NamedGraph,
    Table,
    anndata_source,
    anndata_table,
    check_layer,
    factors_in_order,
    is_anndata,
)
