//! Independent pieces of work on all the cores that the process may use.
//!
//! Threads are scoped, so none outlives a call and the process may fork afterwards. Results come back in the order of
//! the items, so a plan is the same on any number of threads as long as no item looks at how far another has got.

use std::cell::{Cell, RefCell};
use std::iter::Enumerate;
use std::num::NonZeroUsize;
use std::panic::resume_unwind;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::{self, Scope};
use std::vec::IntoIter;

thread_local! {
    static LIMIT: Cell<Option<NonZeroUsize>> = const { Cell::new(None) };
    static CREW: RefCell<Option<Arc<Crew>>> = const { RefCell::new(None) };
}

/// The most threads for work that this thread starts, if that has been limited.
pub fn limit() -> Option<NonZeroUsize> {
    LIMIT.get()
}

/// Sets [`limit`], for a caller that keeps the other cores busy by itself.
pub fn set_limit(threads: Option<NonZeroUsize>) {
    LIMIT.set(threads);
}

/// This thread's limit, or else the cores that affinity and quotas allow, up to `LOADMASTER_THREADS`.
pub fn threads() -> usize {
    let allowed = || {
        let cores = thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        let wanted = std::env::var("LOADMASTER_THREADS").ok().and_then(|text| text.trim().parse().ok());
        wanted.unwrap_or(cores).min(cores)
    };
    CREW.with_borrow(|crew| Some(crew.as_ref()?.threads))
        .unwrap_or_else(|| limit().unwrap_or_else(allowed).get())
}

/// `work` of each item, in their order. Starting a thread takes about 50 µs, so an item should take far longer.
///
/// Items are begun in order: put the longest first. Maps within `work` take the threads that this one leaves idle.
pub fn map<T: Send, R: Send>(items: impl IntoIterator<Item = T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    let items: Vec<T> = items.into_iter().collect();
    let threads = if items.len() > 1 { threads() } else { 1 };
    if threads == 1 {
        return items.into_iter().map(work).collect();
    }
    let outer = CREW.take();
    let crew = outer.clone().unwrap_or_else(|| Arc::new(Crew { threads, busy: 1.into() }));
    let map = Map { crew, queue: Mutex::new(items.into_iter().enumerate()), workers: 1.into(), work };
    let mut done = thread::scope(|scope| map.drain(scope));
    CREW.set(outer);
    done.sort_unstable_by_key(|&(at, _)| at);
    done.into_iter().map(|(_, result)| result).collect()
}

/// The threads of a map and of all the maps within it.
struct Crew {
    threads: usize,
    busy: AtomicUsize,
}

struct Map<T, W> {
    crew: Arc<Crew>,
    queue: Mutex<Enumerate<IntoIter<T>>>,
    workers: AtomicUsize,
    work: W,
}

impl<T: Send, R: Send, W: Fn(T) -> R + Sync> Map<T, W> {
    /// Works until no item is left, and starts a helper whenever items wait and the crew has room for one.
    fn drain<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>) -> Vec<(usize, R)>
    where
        R: 'scope,
    {
        let (Crew { threads, busy }, mut done, mut helpers) = (&*self.crew, Vec::new(), Vec::new());
        CREW.set(Some(Arc::clone(&self.crew)));
        let next = || self.queue.lock().ok().and_then(|mut queue| Some((queue.next()?, queue.len())));
        while let Some(((at, item), waiting)) = next() {
            let one_more = |busy| (waiting > 0 && busy < *threads).then_some(busy + 1);
            if busy.fetch_update(Relaxed, Relaxed, one_more).is_ok() {
                self.workers.fetch_add(1, Relaxed);
                // Where the system refuses a thread, the others do its share.
                let helper = thread::Builder::new().spawn_scoped(scope, || self.drain(scope));
                helpers.extend(helper.inspect_err(|_| self.leave()));
            }
            done.push((at, (self.work)(item)));
        }
        self.leave();
        for helper in helpers {
            done.extend(helper.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
        done
    }

    /// The last worker to leave keeps its place in the crew, for the caller to go on in.
    fn leave(&self) {
        if self.workers.fetch_sub(1, Relaxed) > 1 {
            self.crew.busy.fetch_sub(1, Relaxed);
        }
    }
}

/// [`map`] for work that can fail.
///
/// # Errors
/// That of the first item that has one. All items are run.
pub fn try_map<T: Send, R: Send, E: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    map(items, work).into_iter().collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn results_keep_their_order_on_any_number_of_threads() {
        for count in [1, 2, 7] {
            set_limit(NonZeroUsize::new(count));
            assert!(map(0..1000_u64, |item| item * item).into_iter().eq((0..1000).map(|item| item * item)));
            assert_eq!(try_map(0..50, |item| if item % 7 == 6 { Err(item) } else { Ok(()) }), Err(6));
            assert_eq!(threads(), count);
        }
    }

    #[test]
    fn inner_maps_take_the_idle_threads() {
        set_limit(NonZeroUsize::new(6));
        let all_running = Barrier::new(6);
        let leaders = map([5, 1], |items| map(0..items, |_| all_running.wait().is_leader()));
        assert_eq!(leaders.concat().into_iter().filter(|&is_leader| is_leader).count(), 1);
    }

    #[test]
    fn maps_within_maps_keep_to_the_limit() {
        set_limit(NonZeroUsize::new(3));
        let running = AtomicUsize::new(0);
        let count_running = |_| {
            let count = running.fetch_add(1, Relaxed) + 1;
            thread::yield_now();
            running.fetch_sub(1, Relaxed);
            count
        };
        let counts = map(0..200, |outer| map(0..outer % 9, count_running)).concat();
        assert!(counts.iter().all(|&count| count <= 3));
    }
}
