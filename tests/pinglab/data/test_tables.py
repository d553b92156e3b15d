"""Tables are read as written or rejected, and skipped content is reported."""

import itertools
import warnings

import numpy as np
import pandas as pd
import pytest

from pinglab import InputError
from pinglab.data import DataWarning, load_dataset

pytestmark = pytest.mark.filterwarnings("error::pinglab.data.DataWarning")
SUBJECTS = "subject,trial,label,time_ms,channel\nA,1,0,5,0\nA,1,0,9,1\nA,2,1,6,2\nB,1,0,4,3\n"
UNITS = "trial,label,time_ms,unit,channel\n0,1,3.0,2,0\n0,1,4.0,1,0\n1,0,2.0,0,1\n"
ROW_IDS = "id,label,time_ms,neuron\n0,1,3.0,2\n1,1,4.0,1\n2,1,7.0,2\n"
NUMBERED = "0,1,2\n1,0,255\n0,200,3\n"
VOLTMETER = "sender time_ms V_m\n1 1.0 -70\n1 2.0 -69.5\n"
POPULATIONS = "timestamps population node_ids\n4.3 e 2\n5 i 2\n6.1 e 1\n17.5 e 2\n"


@pytest.fixture
def read_table(tmp_path):
    def read_table(text, suffix=".csv", **options):
        path = tmp_path / f"data{suffix}"
        path.write_bytes(text.encode())
        return load_dataset(path, **options)

    return read_table


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("label,a,b\n" + "0,0.1,\n" * 150 + "1,0.2,0.9\n", {}, "line 2, column 'b' is empty"),
        ("label,a,b\n0,NA,0.1\n1,NA,0.2\n", {}, "line 2, column 'a' has a missing value"),
        ("cat,0.3\ndog,0.3,0.4\ncat,0.5,0.6\n", {"classes": "cat,dog"}, "line 1 is short"),
        ("label,a,b\ncat,NA,NA\ndog,0.3,0.4\n", {"classes": "cat,dog"}, "line 2.*missing value"),
        ("cat,NA,NA\ndog,0.3,0.4\n", {"classes": "cat,dog"}, "line 1.*missing value"),
        ("label,a\n0,0.5\nNA,0.5\n1,0.5\n", {}, "line 3, column 'label' has a missing value"),
        ("label,a\n0,0.5\n1,0.5,0.5\n", {}, "line 3 has 3 cells"),
        ('label,a,b\n0,0.5,"open\n1,0.5,x\n', {}, "check its quotes"),
        ("label a b\n0 0,5 0,25\n", {}, "separator=space"),
        ('y,t_ms,unit\n0,0.5,1\n0,"1,250.5",1\n', {}, "line 3, column 't_ms': '1,250.5'"),
        (NUMBERED, {"label_column": "first"}, "column names or data.*header=true"),
        ("n,a,label\n1,200,0\n2,9,1\n3,0,1\n", {}, "'n' counts the rows.*ignore_columns=n"),
        ("label,target,a\n0,1,0.5\n", {}, "'label', 'target' could each be.*label_column"),
        (SUBJECTS, {}, "'subject' varies.*presentation_columns=subject,trial"),
        (UNITS, {}, "'unit', 'channel' could each be.*channel_column=unit"),
        (UNITS, {"channel_column": "channel"}, "'unit' varies.*ignore_columns=unit"),
        (ROW_IDS, {}, "column 'id'.*ignore_columns=id"),
        ("trial,sample,y,t_ms,unit\n0,1,0,1,0\n0,1,0,2,0\n0,2,0,1,0\n", {}, "'trial', 'sample'"),
        ("trial,sample,y,t_ms,unit\n0,a,0,1,0\n1,a,0,2,0\n", {}, "'trial', 'sample'"),
        (SUBJECTS + ",1,0,7,3\n", {}, "'subject' varies"),
        (SUBJECTS.replace("B", "NA"), {}, "'subject' varies"),
        (",X,a,label\n1,1,200,0\n2,2,9,1\n3,3,0,1\n", {}, "'X' counts the rows"),
        ("a,b,y\n5,1,0\n", {"time_column": "1", "channel_column": "b"}, "time_column=a"),
        ('"a" "label"\n"1" 0.5 1\n', {}, "including the row names"),
        ("trial,y,t_ms,unit\n0,0,1,0\n,0,2,0\n", {}, "line 3, column 'trial' is empty"),
        ("y t_ms unit gain\n0 1 2 7\n0 2 8\n0 3 1 9\n", {}, "line 3 is short"),
        (POPULATIONS, {"time_unit": "ms", "need_labels": False}, "populations.*population=e"),
        ("2 0.0043\n1 0.0061\n", {"need_labels": False}, "events or.*time_unit.*label_column"),
        (VOLTMETER, {"need_labels": False}, "'V_m' varies.*trace.*ignore_columns=V_m"),
        (VOLTMETER.replace("69.5", "70"), {"need_labels": False}, "'V_m' is numeric.*trace"),
        (VOLTMETER + "2 1.0 -70\n", {"need_labels": False}, "'V_m'.*ignore_columns=V_m"),
        ("label,a,b\n0,0.5,True\n1,0.5,False\n", {}, "'b': 'True' is not a.*ignore_columns=b"),
        ("label,a,b\n0,0.5,yes\n1,0.5,\n", {}, "'b': 'yes' is not a plain number"),
        ("label,a,b\n0,0.5,50%\n1,0.5,2.5 mV\n", {}, "'b': '50%' is not a plain number"),
        ("2 4\n1 6\n", {"need_labels": False, "time_unit": "ms"}, "time_column=last"),
    ],
)
def test_ambiguous_or_incomplete_tables_are_refused(read_table, text, options, message):
    with pytest.raises(InputError, match=message), warnings.catch_warnings(action="ignore"):
        read_table(text, **options)


@pytest.mark.parametrize(
    ("text", "options", "expected_channels"),
    [
        (SUBJECTS, {"presentation_columns": "subject,trial"}, [[0, 1], [2], [3]]),
        (SUBJECTS, {"ignore_columns": "subject"}, [[0, 1, 3], [2]]),
        (UNITS, {"ignore_columns": "channel"}, [[2, 1], [0]]),
        (ROW_IDS, {"ignore_columns": "id"}, [[2, 1, 2]]),
        (ROW_IDS, {"presentation_columns": "id"}, [[2], [1], [2]]),
        (f"trial,y,t_ms,unit\n{2**62 + 1},0,5,0\n{2**62},0,6,2\n", {}, [[2], [0]]),
        ("trial,y,t_ms,unit\n10,0,5,0\n9,0,6,2\n", {}, [[2], [0]]),
        ("a,b,y\n5,1,0\n", {"time_column": "a", "channel_column": "b", "time_unit": "s"}, [[1]]),
    ],
)
def test_events_are_grouped_by_their_identifiers(read_table, text, options, expected_channels):
    dataset = read_table(text, **options)
    assert [channels.tolist() for channels in dataset.channels] == expected_channels


@pytest.mark.parametrize(
    ("text", "message", "presentation_count"),
    [
        ("trial,label,time_ms,channel\n1.1,0,5,0\n1.10,0,6,2\n", "'1.1' and '1.10'", 2),
        ("trial,y,sample_index,t_ms,unit\n0,1,90,3,2\n0,1,120,4,1\n1,0,60,2,0\n", "'sample_i", 2),
        ("id,trial,y,t_ms,unit\n0,0,1,3,2\n1,0,1,4,1\n2,1,0,2,0\n", "not read: 'id'", 2),
        ("subject,trial,y,t_ms,unit\nA,0,1,3,2\nA,0,1,4,1\nB,1,0,2,0\n", "'subject'", 2),
        ("y,t_ms,unit,notes\n1,3,2,ok\n1,4,1,bad\n1,2,0,ok\n", "not read: 'notes'", 1),
        ('y,"Time\n(ms)",unit\n1,3,2\n1,4,2\n', r"quoted cell\): 2", 1),
        ("Rat 4\n\ny,t_ms,unit\n1,3,2\n", r"above the header\): 1", 1),
        ("y,t_ms,unit\n1,3,2\n# 1,4,2\n", r"comments among the rows\): 3", 1),
    ],
)
def test_events_report_what_is_not_read(read_table, text, message, presentation_count):
    with pytest.warns(DataWarning, match=message):
        assert len(read_table(text)) == presentation_count


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",Unnamed: 0,label,a,b\n0,0,1,255,3\n1,1,0,7,90\n", "not read: 1, 'Unnamed: 0'"),
        ("label,a,id,b\n1,255,17,3\n0,7,18,90\n", "not read: 'id'"),
        ("label,class,a,b\n1,dog,255,3\n0,cat,7,90\n", "not read: 'class'"),
        ('label,a,b,file\n1,255,3,"two\nlines"\n0,7,90,x\n', "quoted cell|not read: 'file'"),
    ],
)
def test_intensities_report_what_is_not_read(read_table, text, message):
    with pytest.warns(DataWarning, match=message):
        dataset = read_table(text)
    assert (dataset.labels.tolist(), dataset.images.tolist()) == ([1, 0], [[255, 3], [7, 90]])


@pytest.mark.parametrize(
    ("text", "options", "expected_labels"),
    [
        (NUMBERED, {"label_column": "first", "header": "true"}, [1, 0]),
        (NUMBERED, {"label_column": "first", "header": "false"}, [0, 1, 0]),
        ("0,1,target\n.1,.2,1\n.3,.4,0\n", {}, [1, 0]),
        ("0,1,digit\n.1,.2,1\n.3,.4,0\n", {"label_column": "digit"}, [1, 0]),
        ("target,.1,.2\nother,.3,.4\n", {"classes": "other,target"}, [1, 0]),
        ("label,a,b\n1.10,.1,.2\n1.1,.3,.4\n", {"classes": "1.1,1.10"}, [1, 0]),
        ("label,a,b\nNA,.1,.2\nnull,.3,.4\n", {"classes": "null,NA"}, [1, 0]),
        ("label,a,b\n,mV,Hz\n1,.1,.2\n0,.3,.4\n", {}, [1, 0]),
        ("# a label b\n# Made today\n.1 1 .2\n.3 0 .4\n", {}, [1, 0]),
        ("label,t,cell\n1,.1,.2\n0,.3,.4\n", {"channel_names": "t,cell"}, [1, 0]),
    ],
)
def test_header_is_not_read_as_image(read_table, text, options, expected_labels):
    dataset = read_table(text, **options)
    assert dataset.labels.tolist() == expected_labels
    assert dataset.images.shape[1] == 2


@pytest.mark.parametrize(
    ("suffix", "text", "options"),
    [
        (".dat", "# NEST version: 3.8\nsender\ttime_ms\n2\t4.300\n1\t6.100\n2\t17.500\n", {}),
        (".gdf", "2\t4.300\t\n1\t6.100\t\n2\t17.500\t\n", {"time_unit": "ms"}),
        (".csv", POPULATIONS, {"time_unit": "ms", "population": "e"}),
        (".txt", "# i t\n2 0.0043\n1 0.0061\n2 0.0175\n", {"time_unit": "s"}),
        (".txt", "2 0.0043\n1 0.0061\n2 0.0175\n", {"time_unit": "s"}),
        (".txt", "0.0043 2\n0.0061 1\n0.0175 2\n", {"time_unit": "s"}),
        (".txt", "# Recorded spikes\n2 0.0043\n1 0.0061\n2 0.0175\n", {"time_unit": "s"}),
        (".txt", "# gid, time (s)\n2 0.0043\n1 0.0061\n2 0.0175\n", {}),
        (".csv", "# neuron time_s\n2,0.0043\n1,0.0061\n2,0.0175\n", {}),
    ],
)
def test_simulator_files_load_unedited(read_table, suffix, text, options):
    spikes = read_table(text, suffix, need_labels=False, **options).spikes([0], 20, 0.1)
    assert (spikes.steps.tolist(), spikes.cells.tolist()) == ([43, 61, 175], [2, 1, 2])


def test_structured_array_does_not_merge_trials():
    events = np.rec.fromrecords([(0, 1.0, 0), (1, 2.0, 1)], names="trial,time_ms,channel")
    with pytest.raises(InputError, match=r"'trial'\] varies"):
        load_dataset(events, need_labels=False)
    pooled = load_dataset(events, need_labels=False, ignore_columns="trial")
    assert pooled.channels[0].tolist() == [0, 1]


def test_concatenated_nest_files_keep_every_event(read_table):
    header = "# NEST version: 3.8\nsender\ttime_ms\n"
    text = f"{header}{header}2\t4.300\n2\t17.500\n{header}1\t6.100\n"
    with pytest.warns(DataWarning, match="7, 8"):
        spikes = read_table(text, ".dat", need_labels=False).spikes([0], 20, 0.1)
    assert (spikes.steps.tolist(), spikes.cells.tolist()) == ([43, 61, 175], [2, 1, 2])


@pytest.mark.parametrize("separator", "\t;|, ")
@pytest.mark.parametrize("decimal", ".,")
def test_every_pandas_export_round_trips_exactly(tmp_path, separator, decimal):
    values = np.random.default_rng(0).random((5, 2))
    frame = pd.DataFrame({"a": values[:, 0], "label": [0, 1, 2, 1, 0], "b": values[:, 1]})
    path = tmp_path / "data.csv"
    options = {"separator": "space"} if (separator, decimal) == (" ", ",") else {}
    for line_end, encoding, quoting, columns in itertools.product(
        ["\n", "\r\n", "\r"],
        ["utf-8", "utf-8-sig"],
        [0, 1],
        [["a", "b", "label"], frame.columns[::-1]],
    ):
        frame[columns].to_csv(
            path,
            index=False,
            sep=separator,
            decimal=decimal,
            lineterminator=line_end,
            encoding=encoding,
            quoting=quoting,
        )
        dataset = load_dataset(path, channel_names="a,b", **options)
        assert dataset.images.tolist() == values.tolist()
        assert dataset.labels.tolist() == [0, 1, 2, 1, 0]
