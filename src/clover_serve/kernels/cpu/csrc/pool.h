// The threads that share a kernel's work.
#pragma once

#define NO_ITEM (-1)

// `next` is the item that this thread will run afterwards, so that it can be prefetched, or NO_ITEM.
typedef void Task(const void *job, int item, int next);

// Runs items 0 to count - 1, on the calling thread and on any worker that turns up in time.
void share_work(Task *task, const void *job, int count);

int thread_count(void);
