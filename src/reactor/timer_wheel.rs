//! A hierarchical timer wheel with nanosecond resolution.
//!
//! A deadline is treated as eleven base-64 digits. It is stored at the level of the highest digit in
//! which it differs from the `cursor`, in the list that its own digit selects. Therefore:
//!
//! - Lists are numbered in time order, and the first non-empty one holds the next deadline.
//! - Equal deadlines always share a list, which keeps them in insertion order.
//! - When a list's earliest deadline is reached, the cursor moves there and the rest of the list
//!   cascades to lower levels. Nothing happens between deadlines, so the wheel needs no tick.
//!
//! New timers stay in a pending list until `insert_pending`. That bounds a batch, and keeps timers
//! out of the wheel that are cancelled or rescheduled in the iteration that armed them.

use std::mem;
use std::time::Duration;

use super::clock::Timestamp;
use super::coalescer::compute_slack_micros;
use crate::util::key::KEY_BITS;

#[cfg(test)]
mod tests;

const LEVEL_COUNT: usize = 11;
/// The list of expired timers, in firing order.
const DUE: usize = LEVEL_COUNT * 64;
/// The list of timers that have not entered the wheel, in insertion order.
const PENDING: usize = DUE + 1;

/// A timer's index, or `END + n` at either end of list `n`, so that a timer can be unlinked without
/// knowing its list.
pub(super) type Link = u32;
const END: Link = 2 << KEY_BITS;
const UNLINKED: Link = Link::MAX;

#[derive(Clone, Copy)]
pub(super) struct Node {
    deadline: Timestamp,
    prev: Link,
    next: Link,
}

impl Node {
    pub(super) const UNLINKED: Self =
        Self { deadline: Timestamp::NEVER, prev: UNLINKED, next: UNLINKED };

    pub(super) fn deadline(&self) -> Timestamp {
        self.deadline
    }

    /// Moves the deadline of a timer that has not expired to a later one. The timer stays in its list,
    /// whose cascade then finds the new deadline.
    #[inline]
    pub(super) fn postpone(&mut self, deadline: Timestamp) {
        self.deadline = deadline;
    }

    /// False once [`TimerWheel::pop_due`] has returned the timer.
    pub(super) fn is_linked(&self) -> bool {
        self.prev != UNLINKED
    }
}

/// The storage of the timers' nodes.
pub(super) trait Nodes {
    fn node(&mut self, link: Link) -> &mut Node;
}

#[derive(Clone, Copy)]
struct List {
    first: Link,
    last: Link,
    /// A lower bound of the list's deadlines. Removal does not update it, and so stays O(1).
    earliest: Timestamp,
}

impl List {
    const fn empty(index: usize) -> Self {
        let end = END + index as Link;
        Self { first: end, last: end, earliest: Timestamp::NEVER }
    }
}

pub(super) struct TimerWheel<N> {
    pub(super) nodes: N,
    lists: Box<[List; PENDING + 1]>,
    /// For each list, a lower bound of its timers' slack in microseconds. A cascade passes it on, so
    /// that no timer has to store its own.
    slack_micros: Box<[u16; PENDING + 1]>,
    /// A bit for each non-empty list.
    occupied: [u64; LEVEL_COUNT + 1],
    /// No deadline in the wheel is earlier, and the clock has reached it.
    cursor: Timestamp,
}

impl<N: Nodes> TimerWheel<N> {
    pub(super) fn new(nodes: N, now: Timestamp) -> Self {
        let lists = Box::new(std::array::from_fn(List::empty));
        Self {
            nodes,
            lists,
            slack_micros: Box::new([0; _]),
            occupied: [0; LEVEL_COUNT + 1],
            cursor: now,
        }
    }

    /// Links a new timer, and returns the node that the caller must store for it.
    #[inline(always)]
    pub(super) fn link(&mut self, link: Link, deadline: Timestamp) -> Node {
        self.append(PENDING, link, deadline)
    }

    /// Removes a timer from its list, if it is in one.
    #[inline(always)]
    pub(super) fn unlink(&mut self, Node { prev, next, .. }: Node) {
        match (prev.checked_sub(END), next.checked_sub(END)) {
            _ if prev == UNLINKED => {}
            (Some(list), Some(_)) => self.clear(list as usize),
            (Some(list), None) => {
                (self.lists[list as usize].first, self.nodes.node(next).prev) = (next, prev)
            }
            (None, Some(list)) => {
                (self.nodes.node(prev).next, self.lists[list as usize].last) = (next, prev)
            }
            (None, None) => (self.nodes.node(prev).next, self.nodes.node(next).prev) = (next, prev),
        }
    }

    /// Arms a timer again, whether or not it has fired. A timer that `stays_due` keeps its position,
    /// because it would otherwise never expire if it was rescheduled in every iteration.
    #[inline]
    pub(super) fn reschedule(
        &mut self,
        link: Link,
        deadline: Timestamp,
        stays_due: impl FnOnce(Timestamp) -> bool,
    ) {
        let stored = self.nodes.node(link);
        let node = *stored;
        if node.is_linked() && stays_due(node.deadline) {
            stored.deadline = deadline;
        } else if node.next == END + PENDING as Link && node.is_linked() {
            stored.deadline = deadline;
            self.lists[PENDING].earliest = self.lists[PENDING].earliest.min(deadline);
        } else {
            self.unlink(node);
            self.move_to(PENDING, link, deadline);
        }
    }

    /// Moves the pending timers into the wheel; none can expire before that.
    pub(super) fn insert_pending(&mut self, now: impl FnOnce() -> Timestamp) {
        if self.lists[PENDING].first >= END {
            return;
        }
        let now = now();
        let mut overdue = Vec::new();
        self.drain(PENDING, |wheel, link, deadline| {
            if deadline < wheel.cursor {
                overdue.push((deadline, link))
            } else {
                wheel.insert(link, deadline, compute_slack_micros(deadline.duration_since(now)))
            }
        });
        if !overdue.is_empty() {
            let mut due = Vec::new();
            self.drain(DUE, |_, link, deadline| due.push((deadline, link)));
            due.append(&mut overdue);
            due.sort_by_key(|&(deadline, _)| deadline);
            due.into_iter().for_each(|(deadline, link)| self.move_to(DUE, link, deadline));
        }
    }

    /// A lower bound of the deadlines in the wheel. It is exact unless a timer was removed, in which
    /// case `collect_due` at that time corrects it.
    pub(super) fn next_deadline(&self) -> Timestamp {
        if self.lists[DUE].first < END {
            return self.cursor;
        }
        self.first_list().map_or(Timestamp::NEVER, |list| self.lists[list].earliest)
    }

    /// As `next_deadline`, including the pending timers.
    pub(super) fn earliest_deadline(&self) -> Timestamp {
        self.next_deadline().min(self.lists[PENDING].earliest)
    }

    /// How long the next deadline can be delayed within every timer's slack. It is zero if no other
    /// timer could share the wake-up.
    pub(super) fn find_slack(&self) -> Duration {
        let (deadline, mut limit, mut is_shared) = (self.next_deadline(), Timestamp::NEVER, false);
        if self.lists[DUE].first < END {
            return Duration::ZERO;
        }
        let mut next = self.first_list();
        while let Some(index) = next.filter(|&index| self.lists[index].earliest <= limit) {
            let List { first, last, earliest } = self.lists[index];
            is_shared |= first != last || earliest != deadline;
            limit = limit.min(
                earliest.saturating_add(Duration::from_micros(self.slack_micros[index].into())),
            );
            next = self.find_list_from(index + 1).filter(|_| deadline != Timestamp::NEVER);
        }
        if is_shared { limit.duration_since(deadline) } else { Duration::ZERO }
    }

    /// As `earliest_deadline`, but exact for short lists.
    pub(super) fn find_next_deadline(&mut self) -> Timestamp {
        const MAX_SEARCH_LENGTH: usize = 32;
        let pending = Some(PENDING).filter(|&list| self.lists[list].first < END);
        for list in [self.first_list(), pending].into_iter().flatten() {
            let (mut link, mut earliest) = (self.lists[list].first, Timestamp::NEVER);
            for _ in 0..MAX_SEARCH_LENGTH {
                let node = self.nodes.node(link);
                (link, earliest) = (node.next, earliest.min(node.deadline));
                if link >= END {
                    // A postponed timer can be later than the lists that follow its own.
                    if list == PENDING || self.select_list(earliest.max(self.cursor)) == list {
                        self.lists[list].earliest = earliest;
                    }
                    break;
                }
            }
        }
        self.earliest_deadline()
    }

    /// Queues the timers that have expired at `now` for `pop_due`, and returns whether there are any.
    pub(super) fn collect_due(&mut self, now: Timestamp) -> bool {
        while let Some(list) = self.first_list().filter(|&list| self.lists[list].earliest <= now) {
            self.cursor = self.lists[list].earliest;
            let slack_micros = self.slack_micros[list];
            self.drain(list, |wheel, link, deadline| {
                if deadline <= wheel.cursor {
                    wheel.move_to(DUE, link, deadline);
                } else {
                    wheel.insert(link, deadline, slack_micros);
                }
            });
        }
        self.lists[DUE].first < END
    }

    /// Unlinks the next collected timer, and returns it with its deadline.
    #[inline]
    pub(super) fn pop_due(&mut self) -> Option<(Link, Timestamp)> {
        let link = Some(self.lists[DUE].first).filter(|&link| link < END)?;
        let stored = self.nodes.node(link);
        let node = mem::replace(stored, Node { prev: UNLINKED, ..*stored });
        self.unlink(node);
        Some((link, node.deadline))
    }

    fn first_list(&self) -> Option<usize> {
        let level = self.occupied[..LEVEL_COUNT].iter().position(|&bits| bits != 0)?;
        Some(level * 64 + self.occupied[level].trailing_zeros() as usize)
    }

    /// The first non-empty list of the wheel whose index is at least `start`.
    fn find_list_from(&self, start: usize) -> Option<usize> {
        (start / 64..LEVEL_COUNT).find_map(|level| {
            let bits = self.occupied[level] & u64::MAX << start.saturating_sub(level * 64);
            (bits != 0).then(|| level * 64 + bits.trailing_zeros() as usize)
        })
    }

    #[inline]
    fn select_list(&self, deadline: Timestamp) -> usize {
        let level = ((deadline.0 ^ self.cursor.0) | 1).ilog2() as usize / 6;
        level * 64 + (deadline.0 >> (level * 6)) as usize % 64
    }

    /// Adds a timer to the wheel. Its `deadline` is not before the cursor.
    #[inline]
    fn insert(&mut self, link: Link, deadline: Timestamp, slack_micros: u16) {
        let list = self.select_list(deadline);
        let others = if self.lists[list].first < END { self.slack_micros[list] } else { u16::MAX };
        self.slack_micros[list] = slack_micros.min(others);
        self.move_to(list, link, deadline);
    }

    #[inline(always)]
    fn append(&mut self, index: usize, link: Link, deadline: Timestamp) -> Node {
        let list = &mut self.lists[index];
        list.earliest = list.earliest.min(deadline);
        let prev = mem::replace(&mut list.last, link);
        if prev < END {
            self.nodes.node(prev).next = link;
        } else {
            list.first = link;
            self.occupied[index / 64] |= 1 << (index % 64);
        }
        Node { deadline, prev, next: END + index as Link }
    }

    #[inline]
    fn move_to(&mut self, list: usize, link: Link, deadline: Timestamp) {
        *self.nodes.node(link) = self.append(list, link, deadline);
    }

    #[inline]
    fn clear(&mut self, list: usize) {
        self.lists[list] = List::empty(list);
        self.occupied[list / 64] &= !(1 << (list % 64));
    }

    /// Empties `list`. `relink` must move each timer to another list.
    fn drain(&mut self, list: usize, mut relink: impl FnMut(&mut Self, Link, Timestamp)) {
        let List { first: mut link, last: mut back, .. } = self.lists[list];
        self.clear(list);
        while link < END {
            let Node { deadline, next, .. } = *self.nodes.node(link);
            // Each step in a long list is a cache miss. Walking from the end at the same time loads
            // the second half at no extra cost.
            if back < END {
                back = if back == link || back == next { END } else { self.nodes.node(back).prev };
            }
            relink(self, link, deadline);
            link = next;
        }
    }
}
