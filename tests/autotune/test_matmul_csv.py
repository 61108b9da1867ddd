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


def test_quantized_and_grouped_matmuls(tmp_path):
    rows = "2,16,128,FP8,\n2,16,128,int8,\n2,16,128,w4a16,\n2,16,128,,4\n"
    found = [each.arguments[1] for each in read(tmp_path, f"M,N,K,type,experts\n{rows}")]
    assert [(each.dtype, each.shape, each.strides) for each in found] == [
        (DataType.Float8_e4m3fn, (128, 16), (1, 128)),
        (DataType.Int8, (16, 128), (128, 1)),
        (DataType.UInt8, (16, 64), (64, 1)),
        (DataType.BFloat16, (4, 128, 16), (2048, 1, 128)),
    ]


def test_quantized_and_grouped_matmuls_are_tuned_and_timed(autotune, tmp_path):
    rows = "8,16,128,fp8,\n2,16,128,int4,\n40,16,32,,4\n"
    (tmp_path / "problems.csv").write_text(f"M,N,K,dtype,groups\n{rows}")
    status, output, messages = autotune("run", "problems.csv", "--trials", 1)
    assert (status, "cannot" in messages) == (0, False)
    status, output, _ = autotune(
        "bench", "problems.csv", "--peer", "eager", "--rounds", 1, "--json"
    )
    assert status == 0
    assert [each["eager_us"] > 0 < each["limit_us"] for each in output] == [True] * 3


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffM,N,K\r\n4096,64,8\r\n",
        "My problems\n\nk;note;m;n\n8;a, b;4096,0;64\n;;;\n",
        'M, N, K\n "4,096" , 64.0, 8\n# the end\n',
        "#,M,N,K\n#1,4096,64,8\n",
        "# M,N,K\n#8,8,8\n4096,64,8\n",
        'M,N,K,type,note\n4096,64,8,forward,"two\nlines"\n',
        "M,N,K\n4096,64,8\nK,M,N\n8,4096,64\n",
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
        ("M;N;K\n4,000;8;8\n", "may mark thousands"),
        ("M,N,K,note\n4,096,64,64\n", "line 2: 4,096 may be one number or two"),
        ("M,N,K,why\n8,8,8,small\n1,152,64,64\n", "line 3: 1,152 may be one number or two"),
        ('M,N,K,note\n64,64,64,"5 inch\n32,32,32,x\n', "line 2: a quote is not closed"),
        ("name,M,N,K\n#old,8,8,8\n", "line 2: '#old' may be a name or a comment"),
        ("M,N,K,batch,batch_size\n8,8,8,1,2\n", "line 1: both 'batch' and 'batch_size'"),
        ("M,N,K,transa,transb\n8,8,8,1,0\n", "each must be T or N"),
        ("M,N,K,layout\n8,8,8,XX\n", "layout is 'XX'"),
        ("M,N,K,dtype\n8,8,8,int2\n", "dtype is 'int2'"),
        ("M,N,K,dtype\n8,8,8,int4\n", "a K that is a multiple of 128"),
        ("M,N,K,dtype,batch\n8,8,8,fp8,2\n", "cannot have a batch"),
        ("M,N,K,dtype,groups\n8,8,8,fp32,2\n", "in groups must be of bfloat16"),
    ],
)
def test_a_bad_file_is_reported_with_its_line(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, content)


def test_a_problem_too_large_to_measure_is_refused(tmp_path):
    (workload,) = read(tmp_path, "M,N,K\n1000000,1000000,8\n")
    with pytest.raises(UsageError, match="at most 16 GiB"):
        workload.concretized()


@pytest.mark.parametrize(
    "header", ["M,N,K,batch_size,precision", "m,n,k,Batch Count,Data Type", "M,N,K,B,type"]
)
def test_a_columns_usual_names_are_understood(tmp_path, header, capfd):
    (only,) = read(tmp_path, f"{header}\n64,64,64,8,fp32\n")
    assert (only.name, capfd.readouterr().err) == ("matmul_8x64x64x64_TN_float32", "")


def test_blas_flags_give_the_layout(tmp_path):
    assert read(tmp_path, "m,n,k,transA,transB\n8,8,8,n,t\n")[0].name == "matmul_8x8x8_NT_bfloat16"


@pytest.mark.parametrize("last", ["Total,96,96,96", "Grand total:,,,", ",96,96,96"])
def test_ignored_columns_and_a_row_of_totals_are_each_named_once(tmp_path, last, capfd):
    found = read(tmp_path, f"name,M,N,K,TFLOPS\nup,64,64,64,1.5\ndown,32,32,32,2\n{last}\n")
    assert [each.arguments[0].shape for each in found] == [(64, 64), (32, 32)]
    assert [line.partition("problems.csv")[2] for line in capfd.readouterr().err.splitlines()] == [
        ", line 4: leaving out a row of totals",
        ": ignoring the columns 'name', 'TFLOPS'",
    ]
