//! The wheel against a sorted list. A test through the loop could not choose where the clock starts,
//! and therefore which digits carry.

use super::{Link, Node, Nodes, TimerWheel, Timestamp};
use crate::util::Rng;

impl Nodes for Vec<Node> {
    fn node(&mut self, link: Link) -> &mut Node {
        &mut self[link as usize]
    }
}

/// A timer's deadline, its position in arming order, and its link.
type Entry = (u64, u64, Link);

struct Model {
    wheel: TimerWheel<Vec<Node>>,
    rng: Rng,
    now: u64,
    /// The timers that have not been collected, sorted.
    waiting: Vec<Entry>,
    /// The timers that have been collected and not popped, sorted.
    due: Vec<Entry>,
    /// Every timer that has not been removed, whether or not it has fired.
    links: Vec<Link>,
    arm_count: u64,
    /// The deadlines that `postpone` has set.
    postponed: Vec<u64>,
}

/// A duration that is equally likely to fall on each level of the wheel.
fn generate_span(rng: &Rng) -> u64 {
    (rng.next_below(usize::MAX) >> rng.next_below(64)) as u64
}

impl Model {
    fn generate_time(&self) -> u64 {
        std::iter::repeat_with(|| self.generate_any_time())
            .find(|time| !self.postponed.contains(time))
            .unwrap()
    }

    fn generate_any_time(&self) -> u64 {
        let offset = self.rng.next_below(3) as i64 - 1;
        match self.rng.next_below(40) {
            0 => u64::MAX,
            1..5 => self.now.saturating_sub(generate_span(&self.rng)),
            // Equal or adjacent to another deadline.
            5..17 if !self.waiting.is_empty() => self.waiting
                [self.rng.next_below(self.waiting.len())]
            .0
            .saturating_add_signed(offset),
            // Adjacent to the next carry out of some low bits of the clock.
            17..23 => {
                (self.now | ((1 << self.rng.next_below(64)) - 1)).saturating_add_signed(offset + 1)
            }
            _ => self.now.saturating_add(generate_span(&self.rng)),
        }
    }

    fn record_armed(&mut self, link: Link, deadline: u64) {
        self.arm_count += 1;
        let index = self.waiting.partition_point(|entry| entry.0 <= deadline);
        self.waiting.insert(index, (deadline, self.arm_count, link));
    }

    fn record_disarmed(&mut self, link: Link) {
        self.waiting.retain(|entry| entry.2 != link);
        self.due.retain(|entry| entry.2 != link);
    }

    fn insert(&mut self, deadline: u64) {
        let link = self.wheel.nodes.len() as Link;
        let node = self.wheel.link(link, Timestamp(deadline));
        self.wheel.nodes.push(node);
        self.links.push(link);
        self.record_armed(link, deadline);
    }

    fn remove(&mut self) {
        let link = self.links.swap_remove(self.rng.next_below(self.links.len()));
        self.wheel.unlink(self.wheel.nodes[link as usize]);
        self.record_disarmed(link);
    }

    fn reschedule(&mut self) {
        let (link, deadline) =
            (self.links[self.rng.next_below(self.links.len())], self.generate_time());
        let node = &mut self.wheel.nodes[link as usize];
        let previous = node.deadline().0;
        // Postponing does not order equal deadlines, so it is tested on deadlines that stay unique.
        let unique = previous.saturating_add(generate_span(&self.rng) | 1 << 20);
        let deadline = if node.is_linked()
            && previous > self.now
            && self.rng.next_below(2) == 0
            && self.waiting.iter().all(|entry| entry.0 != unique)
        {
            node.postpone(Timestamp(unique));
            self.postponed.push(unique);
            unique
        } else {
            self.wheel.reschedule(link, Timestamp(deadline), |_| false);
            deadline
        };
        self.record_disarmed(link);
        self.record_armed(link, deadline);
    }

    fn advance_to(&mut self, time: u64) {
        if time != u64::MAX {
            self.now = time.max(self.now);
        }
    }

    fn collect(&mut self) {
        self.wheel.insert_pending(|| Timestamp(self.now));
        let expired_count = self.waiting.partition_point(|entry| entry.0 <= self.now);
        self.due.extend(self.waiting.drain(..expired_count));
        self.due.sort_unstable();
        assert_eq!(self.wheel.collect_due(Timestamp(self.now)), !self.due.is_empty());
        if self.due.is_empty() {
            assert!(self.wheel.next_deadline().0 > self.now, "the loop would spin");
        }
        let first = self.due.iter().take(1).chain(self.waiting.first()).map(|entry| entry.0).min();
        let latest = first.unwrap_or(u64::MAX).max(self.now);
        assert!(self.wheel.next_deadline().0 <= latest, "the loop would wake up late");
        assert!(self.wheel.find_next_deadline().0 <= latest, "a host would wake up late");
    }

    fn pop(&mut self, max_count: usize) {
        let expected: Vec<_> =
            self.due.drain(..max_count.min(self.due.len())).map(|entry| entry.2).collect();
        let popped: Vec<_> = std::iter::from_fn(|| self.wheel.pop_due())
            .take(max_count)
            .map(|(link, _)| link)
            .collect();
        assert_eq!(popped, expected);
        assert!(popped.iter().all(|&link| !self.wheel.nodes[link as usize].is_linked()));
    }

    fn run_random_step(&mut self) {
        match self.rng.next_below(500) {
            0 => {
                let spacing = generate_span(&self.rng);
                for index in 0..1100 {
                    self.insert(self.now.saturating_add(spacing.saturating_mul(index * 37 % 101)));
                }
            }
            1..50 if !self.links.is_empty() => self.remove(),
            50..100 if !self.links.is_empty() => self.reschedule(),
            100..120 => self.advance_to(self.generate_time()),
            120..170 => self.advance_to(self.wheel.next_deadline().0),
            170..230 => self.collect(),
            230..290 => self.pop(1 + self.rng.next_below(7)),
            _ => self.insert(self.generate_time()),
        }
    }
}

#[test]
fn wheel_fires_in_the_order_of_a_sorted_list() {
    for seed in 0..400 {
        println!("seed {seed}");
        let rng = Rng::new(seed);
        let now = generate_span(&rng);
        let wheel = TimerWheel::new(Vec::new(), Timestamp(now));
        let mut model = Model {
            wheel,
            rng,
            now,
            waiting: vec![],
            due: vec![],
            links: vec![],
            arm_count: 0,
            postponed: vec![],
        };
        (0..seed / 2).for_each(|_| model.run_random_step());

        // Waiting until each reported deadline, as the loop does, must reach every timer.
        model.collect();
        while model.wheel.next_deadline() != Timestamp::NEVER {
            model.advance_to(model.wheel.next_deadline().0);
            model.collect();
            model.pop(usize::MAX);
        }
        assert!(model.waiting.iter().all(|entry| entry.0 == u64::MAX));
        while !model.links.is_empty() {
            model.remove();
        }
    }
}
