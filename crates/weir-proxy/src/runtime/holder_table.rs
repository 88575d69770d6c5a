//! Records who holds how much of a shared resource, so that it can be taken back from its largest holder.
//!
//! Holders form a tree: source address, then principal, then client.id. Groups are compared only with their siblings, so
//! a host gains nothing by using many names. Every operation is logarithmic in the number of entries.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;
use std::sync::LazyLock;

/// The ids of a connection's address, principal and client.id groups. Each is a hash that includes the one before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Holder([GroupId; 3]);

type GroupId = u64;

const ROOT_GROUP: GroupId = 0;

impl Holder {
    /// A connection whose principal is not known yet.
    pub fn from_address(address: IpAddr) -> Self {
        Self([compute_group_id(ROOT_GROUP, address), 0, 0]).to_unidentified()
    }

    pub fn to_unidentified(self) -> Self {
        let principal = compute_group_id(self.0[0], ());
        Self([self.0[0], principal, compute_group_id(principal, ())])
    }

    pub fn with_identity(self, principal: &str, client_id: &[u8]) -> Self {
        Self([self.0[0], compute_group_id(self.0[0], principal), 0]).with_client_id(client_id)
    }

    /// Digits are ignored, because libraries number the clients of one process: `producer-1`, `producer-2`.
    pub fn with_client_id(self, client_id: &[u8]) -> Self {
        let name: Vec<_> = client_id.iter().filter(|byte| !byte.is_ascii_digit()).collect();
        Self([self.0[0], self.0[1], compute_group_id(self.0[1], name)])
    }

    pub fn is_identified(self) -> bool {
        self.0[1] != self.to_unidentified().0[1]
    }

    pub fn has_same_address(self, other: Self) -> bool {
        self.0[0] == other.0[0]
    }

    /// Each group with its parent, from the address down.
    fn list_edges(self) -> [(GroupId, GroupId); 3] {
        let [address, principal, client] = self.0;
        [(ROOT_GROUP, address), (address, principal), (principal, client)]
    }
}

fn compute_group_id(parent: GroupId, name: impl Hash) -> GroupId {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one((parent, name))
}

/// Entries are identified by their holder and an id that the caller chooses.
pub(crate) struct HolderTable<V> {
    groups: HashMap<GroupId, Group>,
    /// The parent, total and id of each group.
    ranking: BTreeSet<(GroupId, usize, GroupId)>,
    /// The amount and value of each entry, by client.id group and id.
    entries: BTreeMap<(GroupId, u64), (usize, V)>,
}

#[derive(Default)]
struct Group {
    total: usize,
    /// The number of its subgroups, or of its entries at the last level.
    child_count: usize,
}

impl<V> Default for HolderTable<V> {
    fn default() -> Self {
        Self { groups: HashMap::new(), ranking: BTreeSet::new(), entries: BTreeMap::new() }
    }
}

impl<V> HolderTable<V> {
    /// Replaces any entry with the same `holder` and `id`.
    pub fn insert_entry(&mut self, holder: Holder, id: u64, amount: usize, value: V) {
        self.remove_entry(holder, id);
        self.entries.insert((holder.0[2], id), (amount, value));
        self.update_groups(holder, amount as isize, 1);
    }

    pub fn remove_entry(&mut self, holder: Holder, id: u64) -> Option<(usize, V)> {
        let (amount, value) = self.entries.remove(&(holder.0[2], id))?;
        self.update_groups(holder, -(amount as isize), -1);
        Some((amount, value))
    }

    fn update_groups(&mut self, holder: Holder, amount_change: isize, mut child_change: isize) {
        for (parent, id) in holder.list_edges().into_iter().rev().chain([(ROOT_GROUP, ROOT_GROUP)]) {
            let group = self.groups.entry(id).or_default();
            let was_present = group.child_count > 0;
            self.ranking.remove(&(parent, group.total, id));
            group.total = group.total.strict_add_signed(amount_change);
            group.child_count = group.child_count.strict_add_signed(child_change);
            let is_present = group.child_count > 0;
            if !is_present {
                self.groups.remove(&id);
            } else if id != ROOT_GROUP {
                self.ranking.insert((parent, group.total, id));
            }
            child_change = isize::from(is_present) - isize::from(was_present);
        }
    }

    pub fn has_entry(&self, holder: Holder, id: u64) -> bool {
        self.entries.contains_key(&(holder.0[2], id))
    }

    /// The entries of `holder` from `first_id`, in order of id.
    pub fn list_entries(&self, holder: Holder, first_id: u64) -> impl Iterator<Item = (u64, &V)> {
        let range = (holder.0[2], first_id)..=(holder.0[2], u64::MAX);
        self.entries.range(range).map(|((_, id), (_, value))| (*id, value))
    }

    pub fn list_values(&self) -> impl Iterator<Item = &V> {
        self.entries.values().map(|(_, value)| value)
    }

    pub fn total(&self) -> usize {
        self.get_group_total(ROOT_GROUP)
    }

    /// The totals of the holder's address, principal and client.id.
    pub fn get_totals(&self, holder: Holder) -> [usize; 3] {
        holder.0.map(|id| self.get_group_total(id))
    }

    fn get_group_total(&self, id: GroupId) -> usize {
        self.groups.get(&id).map_or(0, |group| group.total)
    }

    /// The largest client.id of the largest principal of the largest address.
    pub fn find_largest_holder(&self) -> Option<Holder> {
        let find_largest_child = |parent| {
            self.ranking.range((parent, 0, 0)..=(parent, usize::MAX, GroupId::MAX)).next_back().map(|(.., id)| *id)
        };
        let address = find_largest_child(ROOT_GROUP)?;
        let principal = find_largest_child(address)?;
        Some(Holder([address, principal, find_largest_child(principal)?]))
    }

    /// Whether `holder` has over `margin` more than `other`, at the first level at which their groups differ.
    pub fn is_larger(&self, holder: Holder, other: Holder, margin: usize) -> bool {
        let difference = holder.0.into_iter().zip(other.0).find(|(id, other_id)| id != other_id);
        difference.is_some_and(|(id, other_id)| self.get_group_total(id) > self.get_group_total(other_id) + margin)
    }

    /// What one entry of `holder` gets if `capacity` is divided equally at every level.
    pub fn compute_fair_share(&self, holder: Holder, capacity: usize) -> usize {
        let groups = [ROOT_GROUP].into_iter().chain(holder.0).filter_map(|id| self.groups.get(&id));
        groups.fold(capacity, |share, group| share / group.child_count)
    }
}

#[cfg(test)]
pub(crate) fn create_holder(host: u8, principal: &str, client_id: &str) -> Holder {
    Holder::from_address([10, 0, 0, host].into()).with_identity(principal, client_id.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_holder_table(entries: &[(Holder, usize)]) -> HolderTable<()> {
        let mut holder_table = HolderTable::default();
        entries.iter().zip(0..).for_each(|((holder, amount), id)| holder_table.insert_entry(*holder, id, *amount, ()));
        holder_table
    }

    #[test]
    fn largest_holder_is_chosen_by_address_then_principal_then_client_id() {
        let entries = [
            (create_holder(1, "alice", "a"), 9),
            (create_holder(2, "bob", "a"), 4),
            (create_holder(2, "carol", "a"), 3),
            (create_holder(2, "carol", "producer-1"), 2),
            (create_holder(2, "carol", "producer-2"), 2),
        ];
        let mut holder_table = create_holder_table(&entries);
        assert_eq!(holder_table.find_largest_holder(), Some(create_holder(2, "carol", "producer-77")));
        assert!(
            holder_table.is_larger(entries[2].0, entries[0].0, 1)
                && !holder_table.is_larger(entries[2].0, entries[0].0, 2)
        );
        assert!(!holder_table.is_larger(entries[3].0, entries[4].0, 0));

        holder_table.insert_entry(entries[1].0, 1, 1, ());
        assert_eq!((holder_table.find_largest_holder(), holder_table.total()), (Some(entries[0].0), 17));
    }

    #[test]
    fn fair_share_does_not_grow_with_names_or_connections() {
        let [single, first, second] = [(1, "a"), (2, "a"), (2, "b")].map(|(host, id)| create_holder(host, "user", id));
        let holder_table = create_holder_table(&[(single, 1), (first, 1), (second, 0), (second, 1)]);
        assert_eq!([single, first, second].map(|holder| holder_table.compute_fair_share(holder, 80)), [40, 20, 10]);
    }

    #[test]
    fn removing_every_entry_leaves_no_state() {
        let entries: Vec<_> =
            (0..60).map(|index| (create_holder(index % 7, ["a", "b"][usize::from(index % 2)], "c"), 3)).collect();
        let mut holder_table = create_holder_table(&entries);
        for ((holder, _), id) in entries.into_iter().zip(0..) {
            assert_eq!([(); 2].map(|()| holder_table.remove_entry(holder, id)), [Some((3, ())), None]);
        }
        assert!(
            holder_table.groups.is_empty()
                && holder_table.ranking.is_empty()
                && holder_table.find_largest_holder().is_none()
        );
    }
}
