import pytest

from tritongemm.cli.shape_list import read_shape_list

CLEAN = "m,n,k,dtype\n16,4096,1024,bf16\n1,2,3,\n"
ROWS = [{"m": 16, "n": 4096, "k": 1024, "dtype": "bf16"}, {"m": 1, "n": 2, "k": 3}]


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "shapes.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_shape_list(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", ",,\n,,,\n\n")),
        CLEAN.upper(),
        "name,m,n,k,dtype\na,16,4096,1024,bf16\nb,1,2,3,\nTotal,17,4098,1027,",
        "\ufeff" + CLEAN,
        'Our "shapes"; by layer,,,\n\n' + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        '"m","n","k","dtype"\n"16","4,096","1024.0","torch.bfloat16"\n# small\n1,2,3',
        "K;Name;DType;N;M\n1.024;Schicht ä;BF16;4 096;16,00\n3;;;2;1",
        "name,m,n,k,dtype\ndécodeur,16,4096,1024,bf16\n,1,2,3,".encode("cp1252"),
        CLEAN.replace("1,2,3", "m,n,k,dtype\n1,2,3"),
        "name,m,n,k,dtype\nsum,16,4096,1024,bf16\nTotal,1,2,3,\nsum,,4098,,",
        "name,m,n,k,dtype\n#1 qkv,16,4096,1024,bf16\n# the rest\n#2,1,2,3,",
        "#,m,n,k,dtype\n1,16,4096,1024,bf16\n2,1,2,3,",
        "# " + CLEAN,
        "# k,n,m\n" + CLEAN,
        "m;n;k;dtype\n1.6E+01;4,096E+03;1.0240e3;bf16\n1.00E+00;2;3",
    ],
    ids=repr,
)
def test_a_saved_list_reads_like_a_clean_one(read, content):
    assert read(content)[:2] == (ROWS, [])


def test_skipped_shapes_are_reported(read):
    found = read("name,m,n,k\na,1,2,3\n#old,7,8,9\n# note\nb,1,2,4\nsum,2,4,7")
    assert [row["k"] for row in found.rows] == [3, 4]
    assert found.skipped == ["line 3, a comment", "line 6, a total"]
    assert read("m,n,k\n1,2,3\n#DIV/0!,2,3").skipped == ["line 3, a comment"]


def test_unknown_columns_are_reported(read):
    rows, ignored, _ = read("m,n,k,Out dtype,dtpye\n1,2,3,fp32,fp64")
    assert (rows, ignored) == ([{"m": 1, "n": 2, "k": 3, "out_dtype": "fp32"}], ["dtpye"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no line names the columns m, n and k"),
        ("1,2,3", "Start the list with the line m,n,k"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("title\nm,n,k\n", "line 2: no shapes follow"),
        ("m,n,k,M\n1,2,3,4", "line 1: two columns are named m"),
        ("title\n\nm,n,k\n\n1,2,x", "line 5: column k: 'x' is not a whole number above 0"),
        ("m,n,k\n0,2,3", "line 2: column m: '0' is not"),
        ("m,n,k\n1.5,2,3", "line 2: column m: '1.5' is not"),
        ("m;n;k\n4.000;2;3", "line 2: column m: '4.000' could be 4 or 4000"),
        ("m,n,k\n4.10E+03,2,3", "line 2: column m: '4.10E.03' may have been rounded"),  # 4096
        ("m,n,k\n1.65E+01,2,3", "line 2: column m: '1.65E.01' is not"),
        ("name,m,n,k,dtype\nsum,1,2,3,fp4", "line 2: column dtype"),
        ("m,n,k\n1,2", "line 2: column k is empty"),
        ("m,n,k\n1,2,4,096", "line 2: it has 4 cells, and the header has 3"),
        ("m,n,k,note\n1,4,096,3", "line 2: column k: '096'"),
        ("m,n,k,dtype\n1,2,3,fp4", "line 2: column dtype: .*'fp4'.*fp16"),
        ('m,n,k,note\n1,2,3,"open\n4,5,6,x', "line 3: .*quotes"),
    ],
)
def test_a_fault_has_its_line_and_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)
