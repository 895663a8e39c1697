//! One cell of the summary behind a call in SQL.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::common::{DFSchema, TableReference};
use datafusion::logical_expr::LogicalPlan;
use fastrand::Rng;
use rekap::format::output;
use rekap::sql::{self, Aggregation, Allowance, Planner, RowExpr, SourceTable, syntax};
use rekap::summary::{Column, Request, Side};
use rekap::time::Zone;
use serde_json::Value;

/// A call, with the values that it folds.
#[derive(Clone)]
pub struct Folding {
    pub request: Request,
    pub inputs: Vec<ArrayRef>,
}

pub struct Cell {
    request: Request,
    pub column: Box<dyn Column>,
}

impl Folding {
    /// The event time of the `rows` is `ts`. It is an error if the function does not take their types.
    pub fn of(call: &str, rows: &RecordBatch) -> Result<Folding, String> {
        let mut planner = Planner::new(Zone::UTC, Allowance::unlimited()).unwrap();
        let table = SourceTable { name: "t".to_owned(), schema: rows.schema(), event_time: "ts".to_owned() };
        planner.add_table(TableReference::bare("t"), Arc::new(table));
        let plan = planner.plan(syntax::parse_query(&format!("SELECT {call} FROM t")).unwrap());
        let plan = plan.map_err(|error| sql::message(&error))?;
        let LogicalPlan::Aggregate(aggregate) = plan.inputs()[0] else { panic!("{call} is no aggregate") };
        let call = Aggregation::of(aggregate).unwrap().calls.remove(0);
        let request = sql::request_of(&call, &DFSchema::try_from(rows.schema()).unwrap()).unwrap().unwrap();
        let input =
            |at: &usize| RowExpr::new(&call.params.args[*at], rows.schema_ref()).unwrap().evaluate(rows).unwrap();
        Ok(Folding { inputs: request.inputs.iter().map(input).collect(), request })
    }

    pub fn empty(&self) -> Cell {
        let mut column = self.request.kind.column();
        column.grow(1);
        Cell { request: self.request.clone(), column }
    }

    pub fn at_once(&self) -> Cell {
        self.empty().fold(self)
    }

    /// Cut at random.
    pub fn pieces(&self, random: &mut Rng) -> Vec<Folding> {
        let rows = self.inputs[0].len();
        let mut cuts: Vec<_> =
            (0..random.usize(1..9)).map(|_| random.usize(..=rows) >> random.usize(0..6)).chain([0, rows]).collect();
        cuts.sort_unstable();
        let piece = |cut: &[usize]| self.inputs.iter().map(|values| values.slice(cut[0], cut[1] - cut[0])).collect();
        cuts.windows(2).map(|cut| Folding { inputs: piece(cut), request: self.request.clone() }).collect()
    }

    /// Folded apart, and merged.
    pub fn in_pieces(&self, random: &mut Rng) -> Cell {
        self.pieces(random).iter().fold(self.empty(), |merged, piece| merged.merge(&piece.at_once()))
    }
}

impl Cell {
    pub fn fold(mut self, values: &Folding) -> Cell {
        self.column.update(&values.inputs, &[&vec![0; values.inputs[0].len()]]).unwrap();
        self
    }

    pub fn merge(mut self, other: &Cell) -> Cell {
        self.column.merge(0, &other.bytes()).unwrap();
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.column.save(0, &mut bytes);
        bytes
    }

    pub fn reloaded(&self) -> Cell {
        let mut fresh = Folding { request: self.request.clone(), inputs: Vec::new() }.empty();
        fresh.column.load(0, &self.bytes()).unwrap();
        fresh
    }

    /// As JSON. The request may be any that its summary serves.
    pub fn read(&self, request: &Request, side: Side) -> Value {
        let mut text = Vec::new();
        output::json_arrays(&[request.read(&*self.column, 0..1, side).unwrap()], 1, &mut text).unwrap();
        serde_json::from_slice::<Value>(&text).unwrap()[0][0].take()
    }

    pub fn answer(&self) -> Value {
        self.read(&self.request, Side::Estimate)
    }

    /// At 95%, around its estimate.
    pub fn bounds(&self) -> [f64; 3] {
        [Side::Lower(0.95), Side::Estimate, Side::Upper(0.95)]
            .map(|side| self.read(&self.request, side).as_f64().unwrap())
    }
}
