//! A task queue on rayon's pool. No result may depend on the number of threads.

use std::sync::Mutex;

/// Elements that a streaming task should cover to amortize its scheduling.
pub const TASK_SIZE: usize = 1 << 14;

/// Calls `work` on each task. A single task runs on the calling thread.
pub fn run_tasks<I: ExactSizeIterator + Send>(tasks: I, work: impl Fn(I::Item) + Sync) {
    run_rows(tasks, TASK_SIZE, work);
}

/// Calls `work` on each row, handing rows of `row_size` elements to the threads in batches.
pub fn run_rows<I: ExactSizeIterator + Send>(rows: I, row_size: usize, work: impl Fn(I::Item) + Sync) {
    let batch_size = TASK_SIZE.div_ceil(row_size);
    let worker_count = rows.len().div_ceil(batch_size).min(rayon::current_num_threads());
    let queue = Mutex::new(rows);
    run_workers(worker_count, &|| {
        let mut batch = Vec::new();
        loop {
            batch.extend(queue.lock().expect("a task iterator panicked").by_ref().take(batch_size));
            if batch.is_empty() {
                return;
            }
            batch.drain(..).for_each(&work);
        }
    });
}

// Not generic, so that rayon's code is instantiated once.
fn run_workers(count: usize, worker: &(dyn Fn() + Sync)) {
    match count {
        0 | 1 => worker(),
        _ => _ = rayon::join(|| run_workers(count / 2, worker), || run_workers(count - count / 2, worker)),
    }
}
