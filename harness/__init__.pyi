from .errors import InputError as InputError
from .errors import MeasurementError as MeasurementError
