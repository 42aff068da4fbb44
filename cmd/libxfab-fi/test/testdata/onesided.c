// An MPI program that checks its own one-sided operations.

#include <mpi.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#define WORLD MPI_COMM_WORLD
#define CHECK(condition)                                                                           \
	((condition) ? 0 :                                                                         \
		       (fprintf(stderr, "rank %d: line %d: not true: %s\n", rank, __LINE__, #condition), \
			MPI_Abort(WORLD, 1)))
#define AT(field) offsetof(struct memory, field)

enum { ROUNDS = 10, BLOCK = 20000 };

// The counters share words with each other.
static struct memory {
	int32_t tickets, swapped, owner;
	int16_t shorts;
	int64_t longs, replaced;
	int32_t block[BLOCK];
} memory = {.swapped = -1, .owner = -1};

int main(int argc, char **argv)
{
	int rank, size;
	static int32_t out[BLOCK], back[BLOCK];
	MPI_Win win;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(WORLD, &rank);
	MPI_Comm_size(WORLD, &size);
	MPI_Win_create(&memory, sizeof memory, 1, MPI_INFO_NULL, WORLD, &win);
	int next = (rank + 1) % size;

	for (int i = 0; i < BLOCK; i++)
		out[i] = i * size + rank;
	MPI_Win_fence(0, win);
	MPI_Put(out, BLOCK, MPI_INT32_T, next, AT(block), BLOCK, MPI_INT32_T, win);
	MPI_Win_fence(0, win);
	MPI_Accumulate(out, BLOCK, MPI_INT32_T, next, AT(block), BLOCK, MPI_INT32_T, MPI_SUM, win);
	MPI_Win_fence(0, win);
	MPI_Get(back, BLOCK, MPI_INT32_T, next, AT(block), BLOCK, MPI_INT32_T, win);
	MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
	for (int i = 0; i < BLOCK; i++)
		CHECK(back[i] == 2 * out[i]);

	// Every rank works on rank 0's memory at once.
	enum { TICKETS, SWAPPED, OWNERS, SUMS };
	int32_t sums[SUMS] = {0}, old;
	MPI_Win_lock_all(0, win);
	for (int i = 0; i < ROUNDS; i++) {
		MPI_Fetch_and_op(&(int32_t){1}, &old, MPI_INT32_T, 0, AT(tickets), MPI_SUM, win);
		MPI_Accumulate(&(int16_t){-1}, 1, MPI_INT16_T, 0, AT(shorts), 1, MPI_INT16_T, MPI_SUM, win);
		MPI_Accumulate(&(int64_t){1LL << 32}, 1, MPI_INT64_T, 0, AT(longs), 1, MPI_INT64_T, MPI_SUM, win);
		MPI_Accumulate(&(int64_t){-5}, 1, MPI_INT64_T, 0, AT(replaced), 1, MPI_INT64_T, MPI_REPLACE, win);
		MPI_Win_flush(0, win);
		sums[TICKETS] += old;
	}
	MPI_Fetch_and_op(&rank, &sums[SWAPPED], MPI_INT32_T, 0, AT(swapped), MPI_REPLACE, win);
	MPI_Compare_and_swap(&rank, &(int32_t){-1}, &old, MPI_INT32_T, 0, AT(owner), win);
	MPI_Win_unlock_all(win);
	sums[OWNERS] = old == -1;
	MPI_Allreduce(MPI_IN_PLACE, sums, SUMS, MPI_INT32_T, MPI_SUM, WORLD);
	MPI_Win_free(&win);

	int all = size * ROUNDS;
	CHECK(sums[TICKETS] == all * (all - 1) / 2 && sums[OWNERS] == 1);
	if (rank == 0) {
		CHECK(memory.tickets == all && memory.shorts == -all && memory.longs == (int64_t)all << 32);
		CHECK(memory.replaced == -5 && memory.owner >= 0);
		CHECK(sums[SWAPPED] + memory.swapped == size * (size - 1) / 2 - 1);
	}
	MPI_Finalize();
	printf("rank %d of %d: right\n", rank, size);
	return 0;
}
