//! Side tables, in which each analysis stores its results for values and nodes.

use std::{
    marker::PhantomData,
    ops::{Index, IndexMut},
};

/// A map from ids to rows. An unwritten row has the default value, so a table need not be resized
/// when the graph grows.
#[derive(Clone)]
pub struct Table<Id, T> {
    rows: Vec<T>,
    default: T,
    id: PhantomData<Id>,
}

impl<Id, T: Default> Table<Id, T> {
    pub fn with_len(len: usize) -> Self {
        let mut rows = Vec::new();
        rows.resize_with(len, T::default);
        Self { rows, default: T::default(), id: PhantomData }
    }
}

impl<Id, T: Default> Default for Table<Id, T> {
    fn default() -> Self {
        Self::with_len(0)
    }
}

impl<Id: Into<usize>, T> Index<Id> for Table<Id, T> {
    type Output = T;

    fn index(&self, id: Id) -> &T {
        self.rows.get(id.into()).unwrap_or(&self.default)
    }
}

impl<Id: Into<usize>, T: Default> IndexMut<Id> for Table<Id, T> {
    fn index_mut(&mut self, id: Id) -> &mut T {
        let index = id.into();
        if index >= self.rows.len() {
            self.rows.resize_with(index + 1, T::default);
        }
        &mut self.rows[index]
    }
}
