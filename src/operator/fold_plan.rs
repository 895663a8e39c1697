//! A build, compiled once for all partitions.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::logical_expr::Expr;

use super::events::NamedExpr;
use crate::format::Flaw;
use crate::pipeline::Summary;
use crate::sql::{self, RowExpr};
use crate::store::BuildId;
use crate::summary::{NO_CELL, Unfit};

#[derive(Debug)]
pub struct FoldPlan {
    pub build: BuildId,
    pub summary: Arc<Summary>,
    /// Whether it counts towards a record's outcome, as retired builds and branches do not.
    pub is_current: bool,
    pub(super) most_bytes_per_record: usize,
    filters: Vec<NamedExpr>,
    dimensions: Vec<NamedExpr>,
    inputs: Vec<Input>,
    /// For each column and expression that the build uses, the measures that a bad value of it
    /// touches. `None` stands for all, when it is a filter or a dimension.
    touched: HashMap<String, Option<Vec<usize>>>,
}

/// What some measures fold: it is evaluated once for all of them.
#[derive(Debug)]
struct Input {
    /// Under which a row that a summary cannot take is reported.
    name: String,
    values: Vec<NamedExpr>,
    filters: Vec<NamedExpr>,
    measures: Vec<usize>,
}

pub struct Grouped {
    pub passed_filter: BooleanBuffer,
    pub dimensions: Vec<ArrayRef>,
}

/// One after another, so that a condition may guard the next.
pub(super) fn narrow(
    rows: &RecordBatch,
    mut wanted: BooleanBuffer,
    filters: &[NamedExpr],
    flaws: &mut Vec<Flaw>,
) -> Result<BooleanBuffer> {
    for filter in filters {
        wanted &= &RowExpr::holds(&filter.evaluate(rows, &wanted, flaws)?);
    }
    Ok(wanted)
}

impl FoldPlan {
    pub fn new(build: BuildId, summary: Arc<Summary>, is_current: bool) -> Result<FoldPlan> {
        let compile = |expr: &Expr| NamedExpr::new(expr, &summary.source);
        let compile_all = |exprs: &[Expr]| exprs.iter().map(compile).collect::<Result<Vec<_>>>();
        let names = |expr: &Expr| summary.source.columns_behind(expr).into_iter().chain([sql::display(expr)]);
        let (mut inputs, mut touched) = (Vec::<Input>::new(), HashMap::<_, Option<Vec<_>>>::new());
        for (number, measure) in summary.measures.iter().enumerate() {
            let name = format!("({})", Vec::from_iter(measure.inputs.iter().map(sql::display)).join(", "));
            let is_shared = |input: &&mut Input| {
                let first = &summary.measures[input.measures[0]];
                (&first.inputs, &first.filters) == (&measure.inputs, &measure.filters)
            };
            if let Some(input) = inputs.iter_mut().find(is_shared) {
                input.measures.push(number);
            } else {
                let (values, filters) = (compile_all(&measure.inputs)?, compile_all(&measure.filters)?);
                inputs.push(Input { name: name.clone(), values, filters, measures: vec![number] });
            }
            for name in measure.expressions().flat_map(names).chain([name]) {
                touched.entry(name).or_default().get_or_insert_default().push(number);
            }
        }
        let grouping = summary.filters.iter().chain(summary.dimensions.iter().map(|(expr, _)| expr));
        touched.extend(grouping.flat_map(names).map(|name| (name, None)));
        let dimensions = summary.dimensions.iter().map(|(expr, _)| compile(expr)).collect::<Result<_>>()?;
        let cell_bytes =
            summary.measures.iter().fold(100, |bytes, own| bytes + *own.kind.stored_bytes().end() as usize);
        Ok(FoldPlan {
            most_bytes_per_record: cell_bytes * summary.tilt.levels().len(),
            build,
            is_current,
            filters: compile_all(&summary.filters)?,
            dimensions,
            inputs,
            touched,
            summary,
        })
    }

    /// Which of the `wanted` rows pass its filters, and their dimensions.
    pub fn group(&self, rows: &RecordBatch, wanted: &BooleanBuffer, flaws: &mut Vec<Flaw>) -> Result<Grouped> {
        let passed_filter = narrow(rows, wanted.clone(), &self.filters, flaws)?;
        let dimensions = self.dimensions.iter().map(|dimension| dimension.evaluate(rows, &passed_filter, flaws));
        Ok(Grouped { dimensions: dimensions.collect::<Result<_>>()?, passed_filter })
    }

    /// Hands `update` each measure's values, and of each list of the rows' `cells` those that it is to fold.
    pub fn measure(
        &self,
        rows: &RecordBatch,
        wanted: &BooleanBuffer,
        cells: &[Vec<u32>],
        flaws: &mut Vec<Flaw>,
        update: &mut impl FnMut(usize, &[ArrayRef], &[Vec<u32>]) -> Result<Vec<Unfit>>,
    ) -> Result<()> {
        for input in &self.inputs {
            let wanted = narrow(rows, wanted.clone(), &input.filters, flaws)?;
            let values = input.values.iter().map(|value| value.evaluate(rows, &wanted, flaws));
            let mut values = values.collect::<Result<Vec<_>>>()?;
            if values.is_empty() {
                values.push(Arc::new(BooleanArray::new(wanted.clone(), None)));
            }
            let only_wanted = |level: &Vec<u32>| {
                level.iter().zip(&wanted).map(|(&cell, keep)| if keep { cell } else { NO_CELL }).collect()
            };
            let filtered: Option<Vec<_>> = (!input.filters.is_empty()).then(|| cells.iter().map(only_wanted).collect());
            let mut unfit = Vec::new();
            for &measure in &input.measures {
                unfit.extend(update(measure, &values, filtered.as_deref().unwrap_or(cells))?);
            }
            unfit.sort_unstable();
            unfit.dedup();
            flaws.extend(unfit.into_iter().map(|(row, reason)| Flaw {
                row,
                field: Some(input.name.clone()),
                reason: reason.to_owned(),
                excerpt: String::new(),
            }));
        }
        Ok(())
    }

    /// The measures that a bad value of `field` touches, if the build uses it or what it is part of.
    pub fn touched_by(&self, field: &str) -> Option<&Option<Vec<usize>>> {
        self.touched.get(field.split('.').next()?).or_else(|| self.touched.get(field))
    }
}
