//! `ThreadPool`.

use std::io::ErrorKind;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::Duration;

use futures::future::try_join_all;
use handbell::EventLoop;
use handbell::task::{Job, ThreadPool};
use handbell::time::timeout;

use crate::common::{Rng, count_open_fds, count_threads, run_in_subprocess, start_watchdog};
use crate::{assert_waits, run, wait_until};

/// Occupies one thread until the sender is dropped.
fn occupy_thread(pool: &ThreadPool) -> (mpsc::Sender<()>, Job<()>) {
    let ((release, released), (started, start)) = (mpsc::channel(), mpsc::channel());
    let job = pool.spawn(move || {
        started.send(()).unwrap();
        let _ = released.recv();
    });
    start.recv().unwrap();
    (release, job)
}

#[test]
fn zero_thread_count_is_rejected() {
    let error = ThreadPool::new(0, 8).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert_eq!(error.to_string(), "thread_count must be at least 1, got 0");
}

#[test]
fn pool_and_future_work_across_threads_without_a_loop() {
    fn assert_shareable(_: &(impl Clone + Send + Sync)) {}
    let _watchdog = start_watchdog();
    let pool = ThreadPool::new(1, usize::MAX).unwrap();
    assert_shareable(&pool);
    let job = pool.spawn(|| 7);
    assert_eq!(thread::spawn(|| futures::executor::block_on(job)).join().unwrap().unwrap(), 7);
}

#[test]
fn jobs_start_in_submission_order_through_a_full_queue() {
    run(async {
        let (pool, next_index) = (ThreadPool::new(1, 2)?, Arc::new(AtomicUsize::new(0)));
        let jobs = (0..1000).map(|_| {
            let next_index = Arc::clone(&next_index);
            pool.spawn(move || next_index.fetch_add(1, SeqCst))
        });
        assert_eq!(try_join_all(jobs).await?, Vec::from_iter(0..1000));
        Ok(())
    });
}

#[test]
fn exactly_thread_count_jobs_run_concurrently() {
    run(async {
        let (pool, barrier) = (ThreadPool::new(3, 0)?, Arc::new(Barrier::new(3)));
        let jobs = (0..30).map(|_| {
            let barrier = Arc::clone(&barrier);
            pool.spawn(move || (barrier.wait(), thread::current().id()).1)
        });
        let thread_ids: std::collections::HashSet<_> =
            try_join_all(jobs).await?.into_iter().collect();
        assert_eq!(thread_ids.len(), 3);
        Ok(())
    });
}

#[test]
fn full_queue_rejects_try_execute_and_delays_execute() {
    run(async {
        let (pool, (sender, receiver)) = (ThreadPool::new(1, 2)?, mpsc::channel());
        let create_job = |index: u32| {
            let sender = sender.clone();
            move || sender.send(index).unwrap()
        };
        let (release, _running) = occupy_thread(&pool);
        assert!(pool.try_execute(create_job(0)).is_ok());
        pool.execute(create_job(1)).await;
        assert!(pool.try_execute(create_job(2)).is_err());
        assert_waits(pool.execute(create_job(3))).await;
        let mut waiting = Box::pin(pool.execute(create_job(4)));
        assert_waits(&mut waiting).await;
        drop(release);
        waiting.await;
        drop(sender);
        assert_eq!(Vec::from_iter(receiver), [0, 1, 4]);
        Ok(())
    });
}

#[test]
fn cancelled_job_never_runs_and_frees_its_closure_and_its_capacity() {
    run(async {
        let (pool, run_count) = (ThreadPool::new(1, 1)?, Arc::new(AtomicUsize::new(0)));
        let (release, running) = occupy_thread(&pool);
        let [queued, waiting] = [(); 2].map(|()| {
            let run_count = Arc::clone(&run_count);
            pool.spawn(move || run_count.fetch_add(1, SeqCst))
        });
        drop(queued);
        waiting.abort();
        assert_eq!(Arc::strong_count(&run_count), 1);
        assert!(waiting.await.unwrap_err().is_cancelled());
        assert!(pool.try_execute(|| ()).is_ok());
        running.abort();
        drop(release);
        running.await?;
        assert_eq!(run_count.load(SeqCst), 0);
        Ok(())
    });
}

#[test]
fn panics_in_jobs_and_their_destructors_do_not_affect_the_pool() {
    struct PanicOnDrop;
    impl Drop for PanicOnDrop {
        fn drop(&mut self) {
            panic!("in a destructor");
        }
    }
    run(async {
        let pool = ThreadPool::new(1, 4)?;
        let thread_id = pool.spawn(|| thread::current().id()).await?;
        let error = pool.spawn(|| panic!("in a job")).await.unwrap_err();
        assert!(error.to_string().contains(file!()), "{error}");
        assert_eq!(error.into_panic().downcast_ref(), Some(&"in a job"));

        let barrier = Arc::new(Barrier::new(2));
        let job_barrier = Arc::clone(&barrier);
        let discarded = pool.spawn(move || (job_barrier.wait(), job_barrier.wait(), PanicOnDrop));
        barrier.wait();
        let captured = PanicOnDrop;
        let cancelled = pool.spawn(move || drop(captured));
        cancelled.abort();
        assert!(cancelled.await.unwrap_err().is_panic());
        drop(discarded);
        barrier.wait();
        assert_eq!(pool.spawn(|| thread::current().id()).await?, thread_id);
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn dropped_pool_runs_its_remaining_jobs_and_leaves_no_thread_or_fd() {
    run_in_subprocess(|| {
        let before = (count_threads(), count_open_fds());
        let pool = ThreadPool::new(1, 1).unwrap();
        assert_eq!(count_threads(), before.0 + 1);
        let (release, _running) = occupy_thread(&pool);
        let jobs = Vec::from_iter((0..5).map(|index| pool.spawn(move || index)));
        drop((pool, release));
        assert_eq!(handbell::block_on(try_join_all(jobs)).unwrap(), [0, 1, 2, 3, 4]);
        wait_until(|| (count_threads(), count_open_fds()) == before);
    });
}

#[test]
fn virtual_time_waits_for_queued_jobs() {
    let _watchdog = start_watchdog();
    let event_loop = EventLoop::builder().virtual_time(true).build().unwrap();
    let pool = ThreadPool::new(1, 0).unwrap();
    event_loop.block_on(async {
        let jobs = [(); 3].map(|()| pool.spawn(|| thread::sleep(Duration::from_millis(2))));
        timeout(Duration::from_nanos(1), try_join_all(jobs)).await.unwrap().unwrap();
    });
}

#[test]
fn every_job_either_runs_or_reports_cancellation_under_contention() {
    let _watchdog = start_watchdog();
    let (pool, run_count) = (ThreadPool::new(3, 4).unwrap(), Arc::new(AtomicUsize::new(0)));
    let submit_jobs = async |seed| {
        let (mut rng, mut success_count) = (Rng::new(seed), 0);
        for _ in 0..100 {
            let jobs = [(); 20].map(|()| {
                let run_count = Arc::clone(&run_count);
                pool.spawn(move || run_count.fetch_add(1, SeqCst))
            });
            jobs.iter().filter(|_| rng.next_u64().is_multiple_of(3)).for_each(Job::abort);
            for job in jobs {
                match job.await {
                    Ok(_) => success_count += 1,
                    Err(error) => assert!(error.is_cancelled()),
                }
            }
        }
        success_count
    };
    let success_count: usize = thread::scope(|scope| {
        let submit_jobs = &submit_jobs;
        let threads =
            [1, 2, 3].map(|seed| scope.spawn(move || handbell::block_on(submit_jobs(seed))));
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    assert_eq!(run_count.load(SeqCst), success_count);
}
