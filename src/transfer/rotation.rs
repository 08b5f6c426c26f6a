//! A queue in which owners take turns.

use std::collections::VecDeque;

/// First in, first out for each owner; one item from each owner in turn.
pub(super) struct Rotation<T>(VecDeque<(usize, VecDeque<T>)>);

impl<T> Rotation<T> {
    pub(super) fn new() -> Self {
        Self(VecDeque::new())
    }

    pub(super) fn push(&mut self, owner: usize, item: T) {
        match self.0.iter_mut().rfind(|(other, _)| *other == owner) {
            Some((_, items)) => items.push_back(item),
            None => self.0.push_back((owner, VecDeque::from([item]))),
        }
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        let (owner, mut items) = self.0.pop_front()?;
        let item = items.pop_front();
        if !items.is_empty() {
            self.0.push_back((owner, items));
        }
        item
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_owner_waits_for_one_item_of_each_other() {
        let mut rotation = Rotation::new();
        for (owner, item) in [(1, "a1"), (1, "a2"), (1, "a3"), (2, "b1"), (2, "b2"), (3, "c1")] {
            rotation.push(owner, item);
        }
        let order: Vec<_> = std::iter::from_fn(|| rotation.pop()).collect();
        assert_eq!(order, ["a1", "b1", "c1", "a2", "b2", "a3"]);
    }
}
