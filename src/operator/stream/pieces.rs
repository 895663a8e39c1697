//! A group's cells in windows. Each folds one source partition's events in their order, and they are merged in the
//! order of the partitions, so a window's row does not depend on how the partitions took turns.

use anyhow::Result;
use datafusion::arrow::array::{ArrayRef, new_null_array};
use datafusion::arrow::buffer::BooleanBuffer;
use serde::{Deserialize, Serialize};

use super::out::Out;
use super::parcel::Rows;
use super::pool::Pool;
use super::sender::measured_columns;
use super::state::{Kept, State};
use crate::operator::FoldPlan;
use crate::pipeline::stream::Grouping;
use crate::sql::batch_of;
use crate::summary::NO_CELL;
use crate::time::Micros;

#[derive(Default, Serialize, Deserialize)]
pub struct Group {
    /// By partition, and then by age.
    pub pieces: Vec<Piece>,
    /// The start of each window whose row is in the topic, and a hash of that row.
    pub written: Vec<(Micros, u64)>,
    /// How many windows from this pane on are to be written, or how many events a count's last pane lacks.
    pub left: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Piece {
    pub partition: i32,
    /// Of its events.
    pub first: Micros,
    pub last: Micros,
    /// Whether a session's row lacks some of them.
    pub is_unwritten: bool,
    #[serde(skip)]
    pub cell: u32,
}

impl Kept for Group {
    fn is_empty(&self) -> bool {
        self.pieces.is_empty() && self.written.is_empty()
    }

    fn heap_bytes(&self) -> usize {
        self.pieces.capacity() * size_of::<Piece>() + self.written.capacity() * size_of::<(Micros, u64)>()
    }

    fn cells(&mut self) -> impl Iterator<Item = &mut u32> {
        self.pieces.iter_mut().map(|piece| &mut piece.cell)
    }
}

impl Group {
    /// The partition's youngest piece that `fits`, or else a new one. It is widened to take in `time`.
    #[inline]
    pub fn piece(
        &mut self,
        partition: i32,
        time: Micros,
        fits: impl Fn(&Piece) -> bool,
        pool: &mut Pool,
    ) -> &mut Piece {
        let end = self.pieces.partition_point(|piece| piece.partition <= partition);
        let mut own = (0..end).rev().take_while(|at| self.pieces[*at].partition == partition);
        let at = own.find(|at| fits(&self.pieces[*at])).unwrap_or_else(|| {
            // Most groups have one piece, and a vector would make room for four.
            self.pieces.reserve_exact(usize::from(self.pieces.is_empty()));
            self.pieces
                .insert(end, Piece { partition, first: time, last: time, is_unwritten: false, cell: pool.take() });
            end
        });
        let piece = &mut self.pieces[at];
        (piece.first, piece.last) = (piece.first.min(time), piece.last.max(time));
        piece
    }

    pub fn free(&mut self, is_over: impl Fn(&Piece) -> bool, pool: &mut Pool) -> Result<()> {
        self.pieces.extract_if(.., |piece| is_over(piece)).try_for_each(|piece| pool.give_back(piece.cell))?;
        if self.pieces.is_empty() {
            self.pieces = Vec::new();
        }
        Ok(())
    }
}

/// Folds parcels' rows into cells.
pub struct Folder {
    plan: FoldPlan,
    columns: Vec<usize>,
}

impl Folder {
    pub fn new(grouping: &Grouping) -> Result<Folder> {
        Ok(Folder {
            plan: FoldPlan::new(0, grouping.summary.clone(), false)?,
            columns: measured_columns(&grouping.summary),
        })
    }

    /// Each list of `cells` has one for each row.
    pub fn fold(&self, rows: &Rows, cells: &[Vec<u32>], state: &mut State<Group>, out: &mut Out) -> Result<()> {
        let (count, mut flaws) = (rows.times.len(), Vec::new());
        // No expression reads the others.
        let unread = new_null_array(&datafusion::arrow::datatypes::DataType::Null, count);
        let mut columns = vec![unread; self.plan.summary.source.schema.fields().len()];
        self.columns.iter().zip(rows.columns.columns()).for_each(|(at, column)| columns[*at] = column.clone());
        let wanted = BooleanBuffer::collect_bool(count, |row| cells[0][row] != NO_CELL);
        let mut update = |measure: usize, values: &[ArrayRef], cells: &[Vec<u32>]| {
            state.pool.columns[measure].update(values, &Vec::from_iter(cells.iter().map(Vec::as_slice)))
        };
        self.plan.measure(&batch_of(columns, count)?, &wanted, cells, &mut flaws, &mut update)?;
        out.fail_each(flaws, |row| (rows.partition, rows.offsets[row]));
        Ok(())
    }
}
