"""`fast_dataclass` behaves like a frozen dataclass."""

import dataclasses
import pickle
from dataclasses import field

import pytest

from batchconv.ir.fast_dataclass import fast_dataclass


@fast_dataclass(kw_only=True)
class Base:
    flag: bool = False


@fast_dataclass()
class Point(Base):
    x: int
    y: int = 0
    notes: list = field(compare=False, default_factory=list)


@fast_dataclass()
class DerivedPoint(Point):
    pass


def test_fields_and_comparison():
    point = Point(1, flag=True)
    assert dataclasses.asdict(point) == {"flag": True, "x": 1, "y": 0, "notes": []}
    assert repr(point) == "Point(flag=True, x=1, y=0, notes=[])"
    assert point.notes is not Point(1).notes
    assert {point, Point(x=1, notes=[2], flag=True), pickle.loads(pickle.dumps(point))} == {point}
    assert point not in (dataclasses.replace(point, y=1), DerivedPoint(1, flag=True), (True, 1, 0))
    assert Point.__match_args__ == ("x", "y", "notes")
    with pytest.raises(dataclasses.FrozenInstanceError):
        point.x = 2


@pytest.mark.parametrize(("values", "named"), [((), {}), ((1, 2, [], True), {}), ((1,), {"x": 1}), ((1,), {"z": 1})])
def test_wrong_arguments(values, named):
    with pytest.raises(TypeError):
        Point(*values, **named)
