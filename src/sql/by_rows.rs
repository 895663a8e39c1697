//! An aggregate that hands each group's row numbers to a closure, which has the rows themselves.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, ListArray};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, UInt32Type};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, Signature, Volatility};

use super::external;

pub type Judge = Arc<dyn Fn(&[u32]) -> anyhow::Result<ScalarValue> + Send + Sync>;

/// It takes a column of `UInt32`. Calls with one `name` must have one meaning.
pub fn by_rows(name: String, output: DataType, judge: Judge) -> AggregateUDF {
    let signature = Signature::exact(vec![DataType::UInt32], Volatility::Immutable);
    AggregateUDF::new_from_impl(ByRows { name, output, signature, empty: Rows { numbers: Vec::new(), judge } })
}

#[derive(Debug)]
struct ByRows {
    name: String,
    output: DataType,
    signature: Signature,
    empty: Rows,
}

#[derive(Clone)]
struct Rows {
    numbers: Vec<u32>,
    judge: Judge,
}

impl std::fmt::Debug for Rows {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} rows", self.numbers.len())
    }
}

impl PartialEq for ByRows {
    fn eq(&self, other: &ByRows) -> bool {
        Arc::ptr_eq(&self.empty.judge, &other.empty.judge)
    }
}

impl Eq for ByRows {}

impl Hash for ByRows {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl AggregateUDFImpl for ByRows {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.output.clone())
    }

    fn default_value(&self, _: &DataType) -> Result<ScalarValue> {
        (self.empty.judge)(&[]).map_err(external)
    }

    fn state_fields(&self, call: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        Ok(vec![Arc::new(Field::new(format!("{}[rows]", call.name), DataType::new_list(DataType::UInt32, true), true))])
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(self.empty.clone()))
    }
}

impl Accumulator for Rows {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.numbers.extend(values[0].as_primitive::<UInt32Type>().iter().flatten());
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        states[0].as_list::<i32>().iter().flatten().try_for_each(|numbers| self.update_batch(&[numbers]))
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        (self.judge)(&self.numbers).map_err(external)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let numbers = self.numbers.iter().copied().map(Some);
        Ok(vec![ScalarValue::List(Arc::new(ListArray::from_iter_primitive::<UInt32Type, _, _>([Some(numbers)])))])
    }

    fn size(&self) -> usize {
        size_of::<Rows>() + self.numbers.capacity() * size_of::<u32>()
    }
}
