//! A queue in which owners take turns, and small items pass them.

use std::collections::VecDeque;

/// The bytes of small items that may pass before the owners get a turn. With the fixed cost that
/// each is charged, they take about as long as one bulk chunk.
const PASSING_BYTES: usize = 4 << 20;
const COST_OF_AN_ITEM: usize = 256 << 10;

/// First in, first out for each owner; one item from each owner in turn.
pub(crate) struct FairQueue<T> {
    owners: VecDeque<(usize, VecDeque<T>)>,
    small: VecDeque<(usize, T)>,
    passed_bytes: usize,
}

impl<T> FairQueue<T> {
    pub(crate) fn new() -> Self {
        Self { owners: VecDeque::new(), small: VecDeque::new(), passed_bytes: 0 }
    }

    pub(crate) fn push(&mut self, owner: usize, item: T) {
        self.items_of(owner).push_back(item);
    }

    /// Makes an item its owner's next.
    pub(crate) fn put_back(&mut self, owner: usize, item: T) {
        self.items_of(owner).push_front(item);
    }

    pub(crate) fn push_small(&mut self, bytes: usize, item: T) {
        self.small.push_back((bytes, item));
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        self.pop_small().or_else(|| self.take_turn(VecDeque::pop_front))
    }

    /// The item that is next, small ones aside, or else a small one.
    pub(crate) fn peek(&self) -> Option<&T> {
        let next = self.owners.front().and_then(|(_, items)| items.front());
        next.or(self.small.front().map(|(_, item)| item))
    }

    /// The last item of the oldest group, of the owner whose turn it is.
    pub(crate) fn pop_last_of_oldest(&mut self, group: impl Fn(&T) -> usize) -> Option<T> {
        self.take_turn(|items| {
            let oldest = group(items.front()?);
            let end = items.partition_point(|item| group(item) == oldest);
            items.remove(end.saturating_sub(1))
        })
    }

    /// Some of one owner's items.
    pub(crate) fn take_if(&mut self, owner: usize, is_taken: impl Fn(&T) -> bool) -> VecDeque<T> {
        let items = self.items_of(owner);
        let taken;
        (taken, *items) = items.drain(..).partition(is_taken);
        self.owners.retain(|(_, items)| !items.is_empty());
        taken
    }

    /// A small item, unless it is an owner's turn.
    pub(crate) fn pop_small(&mut self) -> Option<T> {
        if self.owners.is_empty() {
            self.passed_bytes = 0;
        }
        let (bytes, item) = self.small.pop_front_if(|_| self.passed_bytes < PASSING_BYTES)?;
        self.passed_bytes += bytes + COST_OF_AN_ITEM;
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

    fn items_of(&mut self, owner: usize) -> &mut VecDeque<T> {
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
        let mut rotation = FairQueue::new();
        for (owner, item) in [(1, "a1"), (1, "a2"), (1, "a3"), (2, "b1"), (2, "b2"), (3, "c1")] {
            rotation.push(owner, item);
        }
        let order: Vec<_> = iter::from_fn(|| rotation.pop()).collect();
        assert_eq!(order, ["a1", "b1", "c1", "a2", "b2", "a3"]);
    }

    #[test]
    fn one_owners_items_can_be_taken_out_of_turn() {
        let mut rotation = FairQueue::new();
        [(1, 'a'), (2, 'b'), (1, 'c'), (1, 'D'), (3, 'e')]
            .into_iter()
            .for_each(|(owner, item)| rotation.push(owner, item));
        assert_eq!(rotation.take_if(1, |item| item.is_lowercase()), ['a', 'c']);
        assert_eq!(rotation.take_if(3, |_| true), ['e']);
        assert_eq!(rotation.take_if(4, |_| true), []);
        assert_eq!(iter::from_fn(|| rotation.pop()).collect::<String>(), "Db");
    }

    #[test]
    fn groups_that_are_taken_from_their_ends_still_end_in_order() {
        let mut rotation = FairQueue::new();
        [(1, 10), (1, 11), (1, 12), (1, 20), (1, 21), (2, 30), (2, 31)]
            .into_iter()
            .for_each(|(owner, item)| rotation.push(owner, item));
        let order: Vec<_> = iter::from_fn(|| rotation.pop_last_of_oldest(|it| it / 10)).collect();
        assert_eq!(order, [12, 31, 11, 30, 10, 21, 20]);
    }

    #[test]
    fn small_items_pass_but_starve_nobody() {
        let mut rotation = FairQueue::new();
        (0..2).for_each(|_| rotation.push(1, 'B'));
        (0..9).for_each(|_| rotation.push_small(768 << 10, 's'));
        assert_eq!(iter::from_fn(|| rotation.pop()).collect::<String>(), "ssssBssssBs");
    }
}
