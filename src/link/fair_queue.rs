//! A round-robin queue, in which a limited burst of small items may go ahead of each turn.

use std::collections::VecDeque;

use crate::tuning::Tuning;

/// Each owner's items leave in order, and the owners give one item each in turn.
pub(super) struct FairQueue<T> {
    /// The owners that have items. It is the first one's turn.
    owners: VecDeque<(u64, VecDeque<T>)>,
    /// The small items, each with its size in bytes.
    small: VecDeque<(usize, T)>,
    /// The bytes that small items have been charged since an owner last had a turn.
    passed_bytes: usize,
    max_passed_bytes: usize,
    small_item_cost: usize,
}

impl<T> FairQueue<T> {
    pub(super) fn new(tuning: &Tuning) -> Self {
        Self {
            owners: VecDeque::new(),
            small: VecDeque::new(),
            passed_bytes: 0,
            max_passed_bytes: tuning.small_burst,
            small_item_cost: tuning.small_chunk_cost,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.owners.is_empty() && self.small.is_empty()
    }

    pub(super) fn push(&mut self, owner: u64, item: T) {
        self.items_of(owner).push_back(item);
    }

    /// Makes an item its owner's next.
    pub(super) fn push_front(&mut self, owner: u64, item: T) {
        self.items_of(owner).push_front(item);
    }

    pub(super) fn push_small(&mut self, bytes: usize, item: T) {
        self.small.push_back((bytes, item));
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        self.pop_small().or_else(|| self.take_turn(VecDeque::pop_front))
    }

    /// Returns the next item of the owner whose turn it is, or a small one if there is no owner.
    pub(super) fn peek(&self) -> Option<&T> {
        let next = self.owners.front().and_then(|(_, items)| items.front());
        next.or(self.small.front().map(|(_, item)| item))
    }

    /// Takes the last item of the oldest group of the owner whose turn it is.
    pub(super) fn pop_last_of_oldest(&mut self, group: impl Fn(&T) -> usize) -> Option<T> {
        self.take_turn(|items| {
            let oldest = group(items.front()?);
            let end = items.partition_point(|item| group(item) == oldest);
            items.remove(end.saturating_sub(1))
        })
    }

    /// Takes some of one owner's items out of turn.
    pub(super) fn take_if(&mut self, owner: u64, is_taken: impl Fn(&T) -> bool) -> VecDeque<T> {
        let items = self.items_of(owner);
        let taken;
        (taken, *items) = items.drain(..).partition(is_taken);
        self.owners.retain(|(_, items)| !items.is_empty());
        taken
    }

    /// Takes a small item, unless it is an owner's turn.
    pub(super) fn pop_small(&mut self) -> Option<T> {
        if self.owners.is_empty() {
            self.passed_bytes = 0;
        }
        let (bytes, item) =
            self.small.pop_front_if(|_| self.passed_bytes < self.max_passed_bytes)?;
        self.passed_bytes += bytes + self.small_item_cost;
        Some(item)
    }

    fn take_turn(&mut self, take: impl FnOnce(&mut VecDeque<T>) -> Option<T>) -> Option<T> {
        let (owner, mut items) = self.owners.pop_front()?;
        let item = take(&mut items);
        if !items.is_empty() {
            self.owners.push_back((owner, items));
        }
        self.passed_bytes = 0;
        item
    }

    fn items_of(&mut self, owner: u64) -> &mut VecDeque<T> {
        let position =
            self.owners.iter().rposition(|(other, _)| *other == owner).unwrap_or_else(|| {
                self.owners.push_back((owner, VecDeque::new()));
                self.owners.len() - 1
            });
        &mut self.owners[position].1
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    #[test]
    fn a_late_owner_waits_for_one_item_of_each_other() {
        let mut queue = FairQueue::new(&Tuning::standard());
        for (owner, item) in [(1, "a1"), (1, "a2"), (1, "a3"), (2, "b1"), (2, "b2"), (3, "c1")] {
            queue.push(owner, item);
        }
        let order: Vec<_> = iter::from_fn(|| queue.pop()).collect();
        assert_eq!(order, ["a1", "b1", "c1", "a2", "b2", "a3"]);
    }

    #[test]
    fn one_owners_items_can_be_taken_out_of_turn() {
        let mut queue = FairQueue::new(&Tuning::standard());
        for (owner, item) in [(1, 'a'), (2, 'b'), (1, 'c'), (1, 'D'), (3, 'e')] {
            queue.push(owner, item);
        }
        assert_eq!(queue.take_if(1, |item| item.is_lowercase()), ['a', 'c']);
        assert_eq!(queue.take_if(3, |_| true), ['e']);
        assert_eq!(queue.take_if(4, |_| true), []);
        assert_eq!(iter::from_fn(|| queue.pop()).collect::<String>(), "Db");
    }

    #[test]
    fn groups_that_are_taken_from_their_ends_still_end_in_order() {
        let mut queue = FairQueue::new(&Tuning::standard());
        for (owner, item) in [(1, 10), (1, 11), (1, 12), (1, 20), (1, 21), (2, 30), (2, 31)] {
            queue.push(owner, item);
        }
        let order: Vec<_> = iter::from_fn(|| queue.pop_last_of_oldest(|it| it / 10)).collect();
        assert_eq!(order, [12, 31, 11, 30, 10, 21, 20]);
    }

    #[test]
    fn small_items_pass_but_starve_nobody() {
        let mut queue = FairQueue::new(&Tuning::standard());
        for _ in 0..2 {
            queue.push(1, 'B');
        }
        for _ in 0..9 {
            queue.push_small(768 << 10, 's');
        }
        assert_eq!(iter::from_fn(|| queue.pop()).collect::<String>(), "ssssBssssBs");
    }
}
