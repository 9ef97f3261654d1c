"""The ways in which MPI gets into a process: linked into the program, or as another library with MPICH's interface."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from test_ranks import LAUNCH, PATIENCE, TRAIN, X, Y, write_model

PROGRAM = """
#include <cotan/onnx.h>
#include <cotan/tensor_files.h>
#include <cotan/trainer.h>

extern "C" {  // as in Open MPI's mpi.h, which need not be installed
extern struct Opaque ompi_mpi_comm_world, ompi_mpi_float, ompi_mpi_op_sum;
int MPI_Init_thread(int*, char***, int wanted, int* given);
int MPI_Allreduce(const void* from, void* to, int count, Opaque* type, Opaque* operation, Opaque* ranks);
int MPI_Finalize();
}

int main() {
  using namespace cotan;
  int threading = 0;
  MPI_Init_thread(nullptr, nullptr, /*MPI_THREAD_SERIALIZED*/ 2, &threading);
  float workers = 0, sum = 0;
  {
    Trainer trainer(load_onnx("model.onnx"), cross_entropy_loss("y"), SGD{}, {.device = Device::Cpu, .threads = 1});
    trainer.fit(load_tensors("data.npz").feeds());
    workers = trainer.workers().size();
  }
  MPI_Allreduce(&workers, &sum, 1, &ompi_mpi_float, &ompi_mpi_op_sum, &ompi_mpi_comm_world);
  MPI_Finalize();
  return sum == 4 ? 0 : 1;
}
"""

# Rank 0 of two, whose peer says and computes all that it does. A handle that is not MPICH's is an error.
TWIN = """
#include <string.h>
enum { WORLD = 0x44000000, COPY = 0x44000002, BYTE = 0x4c00010d, FLOAT = 0x4c00040a, SUM = 0x58000003 };
int MPI_Get_library_version(char* text, int* length) { *length = strlen(strcpy(text, VERSION)); return 0; }
int MPI_Initialized(int* flag) { return *flag = 0; }
int MPI_Finalized(int* flag) { return *flag = 0; }
int MPI_Init_thread(int* count, char*** words, int wanted, int* given) { *given = wanted; return 0; }
int MPI_Query_thread(int* given) { return 1; }
int MPI_Finalize(void) { return 0; }
int MPI_Abort(int ranks, int status) { return 1; }
int MPI_Error_string(int result, char* text, int* length) { strcpy(text, "a wrong handle"); return 0; }
int MPI_Comm_size(int ranks, int* size) { *size = 2; return ranks != WORLD; }
int MPI_Comm_dup(int ranks, int* copy) { *copy = COPY; return ranks != WORLD; }
int MPI_Comm_set_errhandler(int ranks, int handler) { return ranks != COPY || handler != 0x54000001; }
int MPI_Test(int* request, int* is_done, void* status) { *is_done = 1; return 0; }
int MPI_Ibcast(void* data, int count, int type, int root, int ranks, int* request) { return type != BYTE; }
int MPI_Iallgather(void* own, int count, int type, char* all, int again, int type_again, int ranks, int* request) {
  memcpy(all, own, count), memcpy(all + count, own, count);
  return type != BYTE || ranks != COPY;
}
int MPI_Iallreduce(void* from, float* sums, int count, int type, int operation, int ranks, int* request) {
  for (int i = 0; i < count; ++i) sums[i] *= 2;
  return from != (void*)-1 || type != FLOAT || operation != SUM || ranks != COPY;
}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model()
    np.savez("data.npz", x=X, y=Y)


@pytest.mark.skipif(sys.platform != "linux", reason="only ELF copies a library's variables into a program")
def test_a_program_may_use_mpi_itself(command):
    library, include = command.parents[1] / "lib", Path(__file__).parents[2] / "include"
    Path("program.cpp").write_text(PROGRAM)
    flags = ["-std=c++20", f"-I{include}", f"-L{library}", f"-Wl,-rpath,{library}", "-lcotan"]
    subprocess.run(["c++", "program.cpp", *flags, "-l:libmpi.so.40"], check=True)
    subprocess.run([*LAUNCH, "-n", "2", "./a.out"], check=True, timeout=PATIENCE)


@pytest.mark.parametrize(
    ("version", "status", "said"),
    [(r"MVAPICH2 Version      :\t2.3.7\n", 0, "on 2 ranks"), ("Other MPI 1.0", 1, "knows only Open MPI and the MPICH")],
)
@pytest.mark.skipif(sys.platform != "linux", reason="it builds a library under its name on Linux")
def test_mvapich_is_of_the_mpich_family(cotan, tmp_path, version, status, said):
    Path("twin.c").write_text(TWIN)
    subprocess.run(["cc", "-shared", "-fPIC", f'-DVERSION="{version}"', "twin.c", "-o", "libmpich.so.12"], check=True)
    launched = {"MV2_COMM_WORLD_RANK": "0", "MV2_COMM_WORLD_SIZE": "2", "LD_LIBRARY_PATH": str(tmp_path)}
    done = cotan(*TRAIN.split(), status=status, env=os.environ | launched)
    assert said in done.stdout + done.stderr
