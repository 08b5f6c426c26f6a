//! Best-fit allocation inside a set of mappings.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use super::Mapping;

/// Hands out ranges of its regions. A range never spans two regions, even adjacent ones.
#[derive(Default)]
pub(crate) struct Heap {
    regions: BTreeMap<usize, Arc<Mapping>>,
    free_by_address: BTreeMap<usize, usize>,
    free_by_len: BTreeSet<(usize, usize)>,
}

impl Heap {
    /// Adds a region whose first `taken` bytes are already handed out.
    pub(crate) fn add(&mut self, region: Arc<Mapping>, taken: usize) {
        self.insert_free(region.address() + taken, region.len() - taken);
        self.regions.insert(region.address(), region);
    }

    /// Takes `len` bytes from the smallest free range that holds them.
    pub(crate) fn take(&mut self, len: usize) -> Option<usize> {
        let &(found, address) = self.free_by_len.range((len, 0)..).next()?;
        self.remove_free(address);
        self.insert_free(address + len, found - len);
        Some(address)
    }

    /// Returns the length of the idle region that taking `len` bytes would break into, if any.
    pub(crate) fn would_break_into(&self, len: usize) -> Option<usize> {
        let &(found, address) = self.free_by_len.range((len, 0)..).next()?;
        self.regions.get(&address).is_some_and(|region| region.len() == found).then_some(found)
    }

    /// Takes back a range that was handed out, and gives the free range that it makes with its neighbours.
    pub(crate) fn give_back(&mut self, mut address: usize, mut len: usize) -> Range<usize> {
        let end = address + len;
        if !self.regions.contains_key(&end) {
            len += self.remove_free(end).unwrap_or(0);
        }
        if !self.regions.contains_key(&address)
            && let Some((&before, &before_len)) = self.free_by_address.range(..address).next_back()
            && before + before_len == address
        {
            self.remove_free(before);
            address = before;
            len += before_len;
        }
        self.insert_free(address, len);
        address..address + len
    }

    pub(crate) fn regions(&self) -> impl Iterator<Item = &Arc<Mapping>> {
        self.regions.values()
    }

    /// Returns the region that this address lies in.
    pub(crate) fn region_at(&self, address: usize) -> Option<&Arc<Mapping>> {
        let (&start, region) = self.regions.range(..=address).next_back()?;
        (address < start + region.len()).then_some(region)
    }

    pub(crate) fn free_ranges(&self, region: &Mapping) -> impl Iterator<Item = Range<usize>> {
        let within = self.free_by_address.range(region.address()..region.address() + region.len());
        within.map(|(&address, &len)| address..address + len)
    }

    pub(crate) fn is_idle(&self, region: &Mapping) -> bool {
        self.free_by_address.get(&region.address()) == Some(&region.len())
    }

    /// Moves the region that starts here to another heap, to which its ranges must then be given
    /// back.
    pub(crate) fn move_region(&mut self, address: usize, to: &mut Self) {
        let Some(region) = self.regions.remove(&address) else { return };
        for range in self.free_ranges(&region).collect::<Vec<_>>() {
            self.remove_free(range.start);
            to.insert_free(range.start, range.len());
        }
        to.regions.insert(address, region);
    }

    pub(crate) fn remove_if_idle(&mut self, region: &Mapping) {
        if self.is_idle(region) {
            self.remove_free(region.address());
            self.regions.remove(&region.address());
        }
    }

    pub(crate) fn largest_free(&self) -> usize {
        self.free_by_len.last().map_or(0, |&(len, _)| len)
    }

    /// Returns the length and address of each region with nothing handed out, smallest first from
    /// `min_len`.
    pub(crate) fn idle_regions(&self, min_len: usize) -> impl Iterator<Item = (usize, usize)> {
        self.free_by_len.range((min_len, 0)..).copied().filter(|(len, address)| {
            self.regions.get(address).is_some_and(|region| region.len() == *len)
        })
    }

    /// Removes the smallest idle region whose length is within `min_len..=max_len`.
    pub(crate) fn remove_idle(&mut self, min_len: usize, max_len: usize) -> Option<Arc<Mapping>> {
        let (_, address) = self.idle_regions(min_len).next().filter(|&(len, _)| len <= max_len)?;
        self.remove_free(address);
        self.regions.remove(&address)
    }

    fn insert_free(&mut self, address: usize, len: usize) {
        if len > 0 {
            self.free_by_address.insert(address, len);
            self.free_by_len.insert((len, address));
        }
    }

    fn remove_free(&mut self, address: usize) -> Option<usize> {
        let len = self.free_by_address.remove(&address)?;
        self.free_by_len.remove(&(len, address));
        Some(len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::system::{HUGE_PAGE, MIB};

    fn heap_of(lens: &[usize]) -> Heap {
        let mut heap = Heap::default();
        for &len in lens {
            heap.add(Arc::new(Mapping::new(len).unwrap()), 0);
        }
        heap
    }

    #[test]
    fn takes_from_the_smallest_range_that_fits() {
        let mut heap = heap_of(&[4 * MIB, MIB, 2 * MIB]);
        heap.take(MIB + 64).unwrap();
        let idle: Vec<usize> = heap.idle_regions(0).map(|(len, _)| len).collect();
        assert_eq!(idle, [MIB, 4 * MIB]);
        assert_eq!(heap.take(4 * MIB + 64), None);
    }

    #[test]
    fn ranges_rejoin_in_any_order() {
        for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
            let mut heap = heap_of(&[3 * MIB]);
            let taken = [(); 3].map(|()| heap.take(MIB).unwrap());
            for index in order {
                assert!(heap.remove_idle(0, usize::MAX).is_none());
                heap.give_back(taken[index], MIB);
            }
            assert_eq!(heap.remove_idle(0, usize::MAX).unwrap().len(), 3 * MIB);
        }
    }

    #[test]
    fn adjacent_regions_stay_apart() {
        let region = Arc::new(Mapping::new(2 * HUGE_PAGE).unwrap());
        let first = region.address();
        let second = region.address() + HUGE_PAGE;
        for order in [[first, second], [second, first]] {
            let mut heap = Heap::default();
            heap.regions.extend([(first, region.clone()), (second, region.clone())]);
            for address in order {
                heap.give_back(address, HUGE_PAGE);
            }
            assert_eq!(heap.largest_free(), HUGE_PAGE);
        }
    }
}
