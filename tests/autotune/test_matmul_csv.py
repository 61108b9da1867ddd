import pytest

from autotune.errors import UsageError
from autotune.workloads.matmul_csv import read_matmul_csv
from compiler import DataType


def read(tmp_path, content):
    path = tmp_path / "problems.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_matmul_csv(path)


def test_layout_batch_and_dtype_decide_the_operands(tmp_path):
    plain, batched = read(tmp_path, "M,N,K,layout,batch,dtype\n2,3,5,,,\n2,3,5,NT,4,fp16\n")
    assert [(a.dtype, a.shape, a.strides) for a in plain.arguments + batched.arguments] == [
        (DataType.BFloat16, (2, 5), (5, 1)),
        (DataType.BFloat16, (5, 3), (1, 5)),
        (DataType.Half, (4, 2, 5), (10, 1, 2)),
        (DataType.Half, (4, 5, 3), (15, 3, 1)),
    ]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffM,N,K\r\n4096,64,8\r\n",
        "My problems\n\nk;note;m;n\n8;a, b;4096,0;64\n;;;\n",
        'M, N, K\n "4,096" , 64.0, 8\n# the end\n',
        "M\tN\tK\n4 096\t6.4e1\t8".encode("utf-16"),
    ],
)
def test_files_are_read_as_people_save_them(tmp_path, content):
    assert [each.name for each in read(tmp_path, content)] == ["matmul_4096x64x8_TN_bfloat16"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header line"),
        ("M,N\n1,2\n", "no header line"),
        ("M,N,K\n", "no problems"),
        ("M,N,K\n8,8,8\n8,x,8\n", "line 3: N is 'x'"),
        ("M,N,K\n8,8\n", "line 2: K is empty"),
        ("M,N,K\n# a comment\n#REF!,8,8\n", "line 3: M is '#REF!'"),
        ("M,N,K\n0,8,8\n", "from 1 to"),
        ("M,N,K\n8.5,8,8\n", "whole number"),
        ("M,N,K\n4,096,8,8\n", "4 cells under 3 columns"),
        ("M;N;K\n4.000;8;8\n", "may mark thousands"),
        ("M,N,K,layout\n8,8,8,XX\n", "layout is 'XX'"),
        ("M,N,K,dtype\n8,8,8,int4\n", "dtype is 'int4'"),
    ],
)
def test_a_bad_file_is_reported_with_its_line(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, content)


def test_a_problem_too_large_to_measure_is_refused(tmp_path):
    (workload,) = read(tmp_path, "M,N,K\n1000000,1000000,8\n")
    with pytest.raises(UsageError, match="at most 16 GiB"):
        workload.concretized()
