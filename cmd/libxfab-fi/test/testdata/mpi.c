// An MPI program that checks its own results.

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define CHECK(condition)                                                                           \
	((condition) ? 0 :                                                                         \
		       (fprintf(stderr, "rank %d: line %d: not true: %s\n", rank, __LINE__, #condition), \
			MPI_Abort(WORLD, 1)))

static int rank, size;

static uint32_t word(size_t i, int seed) { return (i + 1) * 2654435761u + seed * 40503u; }

static uint32_t *words(size_t count, int seed)
{
	uint32_t *buf = malloc(count * sizeof *buf + 1);
	for (size_t i = 0; i < count; i++)
		buf[i] = word(i, seed);
	return buf;
}

static void check_words(const uint32_t *buf, size_t count, int seed)
{
	for (size_t i = 0; i < count; i++)
		CHECK(buf[i] == word(i, seed));
}

static int count_of(MPI_Status *status)
{
	int count;
	MPI_Get_count(status, MPI_UINT32_T, &count);
	return count;
}

// Lengths on both sides of the inject and eager limits.
static const int lengths[] = {0, 1, 256, 257, 4096, 4097, 100000};
enum { LENGTHS = sizeof lengths / sizeof *lengths, LONGEST = 100000 };

// Every rank sends to every rank, itself too. Wildcards must find each sender's in order.
static void wildcards(void)
{
	enum { EACH = 3 * LENGTHS };
	uint32_t *out = words(LONGEST, rank), *in = words(LONGEST, -1);
	MPI_Request sends[size * EACH];
	int next[size];
	for (int to = 0; to < size; to++) {
		next[to] = 0;
		for (int i = 0; i < EACH; i++)
			MPI_Isend(out, lengths[i % LENGTHS], MPI_UINT32_T, to, i, WORLD, &sends[to * EACH + i]);
	}
	for (int i = 0; i < size * EACH; i++) {
		MPI_Status status;
		int from = i % 2 && next[i % size] < EACH ? i % size : MPI_ANY_SOURCE;
		MPI_Recv(in, LONGEST, MPI_UINT32_T, from, MPI_ANY_TAG, WORLD, &status);
		CHECK(from == MPI_ANY_SOURCE || from == status.MPI_SOURCE);
		CHECK(status.MPI_TAG == next[status.MPI_SOURCE]++);
		CHECK(count_of(&status) == lengths[status.MPI_TAG % LENGTHS]);
		check_words(in, count_of(&status), status.MPI_SOURCE);
	}
	MPI_Waitall(size * EACH, sends, MPI_STATUSES_IGNORE);
	free(out);
	free(in);
}

static void probes(int to, int from)
{
	uint32_t *out = words(LONGEST, rank), *in = words(LONGEST, -1);
	for (int i = 0; i < LENGTHS; i++) {
		MPI_Request sends[2];
		MPI_Status status;
		MPI_Message claimed;
		int found;
		MPI_Isend(out, lengths[i], MPI_UINT32_T, to, i, WORLD, &sends[0]);
		MPI_Isend(out, 5, MPI_UINT32_T, to, i, WORLD, &sends[1]);
		MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
		CHECK(status.MPI_SOURCE == from && status.MPI_TAG == i && count_of(&status) == lengths[i]);
		MPI_Iprobe(from, 999, WORLD, &found, &status);
		CHECK(!found);
		MPI_Mprobe(from, i, WORLD, &claimed, &status);
		MPI_Recv(in, LONGEST, MPI_UINT32_T, from, i, WORLD, &status); // must pass the claimed one by
		CHECK(count_of(&status) == 5);
		MPI_Mrecv(in, LONGEST, MPI_UINT32_T, &claimed, &status);
		CHECK(count_of(&status) == lengths[i]);
		check_words(in, lengths[i], from);
		MPI_Waitall(2, sends, MPI_STATUSES_IGNORE);
	}
	free(out);
	free(in);
}

static void synchronous(int to, int from)
{
	uint32_t *out = words(LONGEST, rank), *in = words(LONGEST, -1);
	for (int i = 0; i < LENGTHS; i++) {
		MPI_Request request;
		int done;
		MPI_Issend(out, lengths[i], MPI_UINT32_T, to, 1, WORLD, &request);
		MPI_Barrier(WORLD);
		MPI_Test(&request, &done, MPI_STATUS_IGNORE);
		CHECK(!done); // nobody receives before the next barrier
		MPI_Barrier(WORLD);
		MPI_Recv(in, LONGEST, MPI_UINT32_T, MPI_ANY_SOURCE, 1, WORLD, MPI_STATUS_IGNORE);
		MPI_Wait(&request, MPI_STATUS_IGNORE);
		check_words(in, lengths[i], from);

		MPI_Irecv(in, LONGEST, MPI_UINT32_T, from, 2, WORLD, &request);
		MPI_Ssend(out, lengths[i], MPI_UINT32_T, to, 2, WORLD);
		MPI_Wait(&request, MPI_STATUS_IGNORE);
	}
	free(out);
	free(in);
}

static void cancel_and_truncate(int to, int from)
{
	uint32_t out[2] = {1, 2}, in[2] = {0, 0};
	MPI_Request request;
	MPI_Status status;
	int cancelled, class;
	MPI_Irecv(in, 1, MPI_UINT32_T, from, 3, WORLD, &request);
	MPI_Cancel(&request);
	MPI_Wait(&request, &status);
	MPI_Test_cancelled(&status, &cancelled);
	CHECK(cancelled);

	MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
	MPI_Send(out, 2, MPI_UINT32_T, to, 4, WORLD);
	MPI_Error_class(MPI_Recv(in, 1, MPI_UINT32_T, from, 4, WORLD, &status), &class);
	CHECK(class == MPI_ERR_TRUNCATE && in[1] == 0);
	MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void collectives(void)
{
	for (int i = 1; i < LENGTHS; i++) {
		size_t n = lengths[i];
		uint32_t *out = words(n * size, rank), *in = words(n * size, -1);
		MPI_Allreduce(out, in, n, MPI_UINT32_T, MPI_SUM, WORLD);
		for (size_t j = 0; j < n; j++) {
			uint32_t sum = 0;
			for (int r = 0; r < size; r++)
				sum += word(j, r);
			CHECK(in[j] == sum);
		}
		MPI_Alltoall(out, n, MPI_UINT32_T, in, n, MPI_UINT32_T, WORLD);
		for (size_t j = 0; j < n * size; j++)
			CHECK(in[j] == word(rank * n + j % n, j / n));
		free(out);
		free(in);
	}
}

static void broadcast(void)
{
	size_t count = (64 << 20) / sizeof(uint32_t);
	uint32_t *buf = words(count, rank);
	MPI_Bcast(buf, count, MPI_UINT32_T, 1, WORLD);
	check_words(buf, count, 1);
	free(buf);
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(WORLD, &rank);
	MPI_Comm_size(WORLD, &size);
	wildcards();
	for (int step = 1; step <= size / 2; step++) { // within a host, and between hosts
		int to = (rank + step) % size, from = (rank + size - step) % size;
		MPI_Barrier(WORLD);
		probes(to, from);
		MPI_Barrier(WORLD);
		synchronous(to, from);
		cancel_and_truncate(to, from);
	}
	collectives();
	broadcast();

	MPI_Comm host;
	int neighbours;
	MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
	MPI_Comm_size(host, &neighbours);
	MPI_Finalize();
	printf("rank %d of %d, one of %d on its host: right\n", rank, size, neighbours);
	return 0;
}
