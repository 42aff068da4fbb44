// pingpong SIZE COUNT CORE0 CORE1 times MPI_Send and MPI_Recv between two ranks, each
// on its core, and prints the mean of half a round trip.

#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
	const char *launched = getenv("OMPI_COMM_WORLD_RANK");
	if (argc != 5 || !launched) {
		fputs("usage: mpirun -n 2 pingpong SIZE COUNT CORE0 CORE1\n", stderr);
		return 2;
	}
	int size = atoi(argv[1]), count = atoi(argv[2]), rank = atoi(launched) % 2;
	// Before MPI_Init, so that every thread of the rank shares the core.
	cpu_set_t core;
	CPU_ZERO(&core);
	CPU_SET(atoi(argv[3 + rank]), &core);
	if (sched_setaffinity(0, sizeof core, &core)) {
		perror("pin to a core");
		return 1;
	}

	MPI_Init(&argc, &argv);
	char *buf = calloc(1, size);
	double start = 0;
	for (int i = -count / 8; i < count; i++) { // the negative rounds warm up
		if (i == 0)
			start = MPI_Wtime();
		if (rank == 0)
			MPI_Send(buf, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
		MPI_Recv(buf, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		if (rank == 1)
			MPI_Send(buf, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
	}
	if (rank == 0)
		printf("usec/xfer\n%.3f\n", (MPI_Wtime() - start) * 1e6 / count / 2);
	return MPI_Finalize();
}
