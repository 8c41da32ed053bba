"""Faults, stops and wrong models, on a line that the twin's own simulator has no part in."""

from statistics import fmean

import numpy as np
import pytest
from plants import events, written
from small_line import PLANT, SCALES, ejected, flows, followed, logged, purity

from orthokeep import InputError
from orthokeep.twin import Twin

NO_SCALE = '[nodes.{}]\ntype = "outlet"\n'


def without_scale(name):
    return NO_SCALE.format(name) + "scale = { noise = 0.02, every = 10 }\n", NO_SCALE.format(name)


def errors(periods, truth, name):
    true = np.array([own[name].sum() for *_, own in truth]).reshape(-1, 3).mean(1)
    return np.array([one[name].total[0] - true[int(one[name].time // 30)] for one in periods])


@pytest.mark.parametrize(("faulty", "gain"), [("belt", 1.15), ("feed", 0.85), ("product", 1.2)])
def test_the_faulty_scale_is_named_with_its_gain_and_stays_in_use(tmp_path, faulty, gain):
    truth = [*flows(1800)]
    inputs = logged(truth, lambda name, time: gain if name == faulty and time >= 900 else 1)
    periods = followed(written(tmp_path, PLANT), inputs)
    assert {name for one in periods for name, status in one.items() if status.flagged} == {faulty}
    assert not any(one[faulty].flagged for one in periods[:30])
    assert periods[-1][faulty].gain[0] == pytest.approx(gain, abs=0.03)
    assert abs(errors(periods[-10:], truth, faulty).mean()) < 0.02
    assert abs(fmean(one[faulty].residuals["scale"][0] for one in periods[-10:])) < 0.03


def test_a_repaired_scale_is_cleared(tmp_path):
    inputs = logged(
        [*flows(1800)], lambda name, time: 1 + 0.2 * (name == "belt" and 500 < time < 1100)
    )
    periods = followed(written(tmp_path, PLANT), inputs)
    assert events(periods, "cleared")[-1] == "belt.scale agrees with the plant again"
    assert not any(status.flagged for status in periods[-1].values())


def test_where_two_scales_could_be_wrong_both_are_named_and_the_advice_holds(tmp_path):
    """With only the feed's and the belt's, and a screen that lets nothing through."""
    changes = [without_scale(name) for name in ("fines", "product", "reject")]
    changes += [("through = 0.2", "through = 0"), ("through = 0.4", "through = 0")]
    truth = [(time, air, own | {"feed": own["belt"]}) for time, air, own in flows(1200)]
    inputs = logged(
        truth, lambda name, time: 1 + 0.12 * (name == "belt" and time > 600), SCALES[:2]
    )
    periods = followed(written(tmp_path, PLANT, *changes), inputs)
    assert set(periods[-1]["sorter"].suspects) == {"feed", "belt"}
    assert "scales disagree" in periods[-1]["sorter"].held
    assert periods[-1]["sorter"].set_points == periods[-6]["sorter"].set_points
    assert not any(status.flagged for status in periods[-1].values())


def test_a_stop_flags_nothing_and_no_flow_is_negative(tmp_path):
    """Two of the hand sorts fall in the stop, and are empty."""
    truth = [*flows(1800, running=lambda time: not 710 <= time < 1240)]
    periods = followed(written(tmp_path, PLANT), logged(truth, sorted_at=["product"]))
    assert not events(periods, "flagged")
    assert events(periods, "held") == ["sorter holds its set-points: the feed has stopped"]
    assert not periods[-1]["sorter"].held
    bands = [band for one in periods for status in one.values() for band in status.flows.values()]
    assert min(mean for mean, _ in bands) == 0
    for name in SCALES:
        assert np.sqrt(np.mean(errors(periods[6:], truth, name) ** 2)) < 0.02


def test_noise_is_estimated_unless_it_is_given(tmp_path):
    inputs = logged([*flows(2400)])
    path = written(
        tmp_path, PLANT, ('noise = 0.02, every = 10 }\nto = "sorter', 'every = 10 }\nto = "sorter')
    )
    last = followed(path, inputs)[-1]
    assert 0.01 < last["belt"].noise < 0.04
    assert last["feed"].noise == 0.02


def test_hand_sorts_correct_a_table_and_what_another_setting_showed_stays(tmp_path):
    def shares(air):
        return ejected(air) * [1, 3 if air < 3 else 0.6]

    def air(time):
        return 4 if 1800 <= time < 7200 else 2

    truth = [*flows(7290, air, shares=shares)]
    inputs = logged(truth, sorted_at=["product"])
    periods = followed(written(tmp_path, PLANT), inputs)
    assert purity(2) - purity(2, shares) > 0.08
    for period, setting in ((55, 2), (235, 4), (242, 2)):
        outlook = periods[period]["product"].outlooks[0]
        assert outlook.purity == pytest.approx(purity(setting, shares), abs=0.025)


def test_advice_stays_within_a_table_and_says_so(tmp_path):
    short = ("[1, 2, 3, 4, 5]", "[1, 2, 3]"), (", 0.92, 0.97]", "]"), (", 0.23, 0.4]", "]")
    last = followed(written(tmp_path, PLANT, *short), logged([*flows(450)]))[-1]["sorter"]
    assert (last.set_points, last.limited) == ({"air": 3}, "its table ends at air = 3")
    outside = followed(written(tmp_path, PLANT, *short), logged([*flows(450, lambda _: 4.5)]))
    assert outside[-1]["sorter"].set_points == {"air": 4.5}


@pytest.mark.parametrize("limit", [None, 0.9])
def test_prices_take_all_that_a_purity_limit_allows(tmp_path, limit):
    price = (
        'wants = ["glass"]',
        'wants = ["glass"]\nprice = 60' + f"\nmin_purity = {limit}" * bool(limit),
    )
    last = followed(written(tmp_path, PLANT, price), logged([*flows(1200)]))[-1]
    now, advised = last["product"].outlooks
    assert advised.revenue > 1.15 * now.revenue
    assert advised.revenue == pytest.approx(60 * 3.6 * advised.flow)
    assert last["sorter"].set_points["air"] == 5 if limit is None else 0.9 < advised.purity < 0.93


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("through = 0.2", "thru = 0.2", "splits.glass: has no exit 'thru'"),
        ("through = 0.2", "through = 0.2, on = 0.2", "splits.glass: the shares add up to 0.4"),
        (", stone = { through = 0.4 }", "", "nodes.screen.splits: lacks stone"),
        ("0.92, 0.97]", "0.92]", "splits.glass: a list needs a share for each value"),
        ("[1, 2, 3, 4, 5]", "[1, 2, 2, 4, 5]", "over.air: needs two or more values, which rise"),
        ('["glass"]', '["glass"]\nmin_purity = 0.9', "min_purity: needs wants, and a price"),
        ("step = 30", 'step = 30\ntimezone = "Berlin"', "'Berlin' is not a time zone"),
        ("[twin]", '[tags]\nfeed.weight = "WT1"\n[twin]', "tags.feed.weight: is not one of"),
    ],
)
def test_a_bad_description_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=rf"plant\.toml: .*{message}"):
        Twin(written(tmp_path, PLANT, (old, new)))
